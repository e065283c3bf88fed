"""A name for the files' content, wherever they are kept."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from lmkiln.data.reading.content import stored_chunks
from lmkiln.data.reading.transport import without_credentials
from lmkiln.data.reading.types import Remote, SourceFile
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

FULL_HASH_BYTES = 10**9  # Reading all of a larger corpus would hold up every start.
_SAMPLE_BYTES = 1 << 14
_SAMPLES_IN_A_FILE = 4
_SAMPLED_FILES = 256
_BYTES_BETWEEN_REPORTS = 1 << 24


def fingerprint(files: Sequence[SourceFile], reporter: Reporter) -> str:
    """Returns a hash of the files' content.

    A large corpus is known by sizes, times and samples, and a remote file by its address and version.
    """
    total_bytes = sum(file.size for file in files if isinstance(file.location, Path))
    # Among very many files, sizes and times cover all of them, and samples only some.
    sample_every = 1 + len(files) // _SAMPLED_FILES
    whole = hashlib.sha256()
    hashed_bytes = 0
    reported_bytes = 0
    for number, file in enumerate(files):
        content = hashlib.sha256()
        if isinstance(file.location, Remote):
            url = without_credentials(file.location.url)
            content.update(json.dumps([url, file.location.size, file.location.version]).encode())
        elif total_bytes >= FULL_HASH_BYTES:
            content.update(b"".join(_samples(file.location, with_bytes=number % sample_every == 0)))
        else:
            for chunk in stored_chunks(file.location, 0, reporter):
                content.update(chunk)
                hashed_bytes += len(chunk)
                if hashed_bytes - reported_bytes >= _BYTES_BETWEEN_REPORTS:
                    reported_bytes = hashed_bytes
                    reporter.progress(min(1.0, hashed_bytes / max(1, total_bytes)))
        whole.update(f"{file.source} {file.format} {content.hexdigest()}\n".encode())
        if number % 100 == 0:
            reporter.progress()
    return whole.hexdigest()


def _samples(path: Path, *, with_bytes: bool) -> Iterator[bytes]:
    """Yields the file's size and time, and if asked some evenly spaced samples of its bytes."""
    try:
        status = path.stat()
        yield f"{status.st_size} {status.st_mtime_ns}\n".encode()
        if with_bytes:
            with path.open("rb") as stream:
                for sample in range(_SAMPLES_IN_A_FILE):
                    stream.seek(max(0, status.st_size - _SAMPLE_BYTES) * sample // (_SAMPLES_IN_A_FILE - 1))
                    yield stream.read(_SAMPLE_BYTES)
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror or error}.") from None
