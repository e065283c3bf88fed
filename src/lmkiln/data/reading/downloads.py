"""Local copies of remote sources.

Each source has a folder. A copy is named by its URL, size and version, and appears by rename once it is
whole, so jobs that race publish the same bytes. An index lets a later run work offline.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import hub
from lmkiln.data.reading.remote_files import list_remote, remote_chunks
from lmkiln.data.reading.types import Found, Remote
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import remove, staged

_INDEX = "index.json"
_ABANDONED_SECONDS = 24 * 3600


def download(url: str, options: ReadOptions, reporter: Reporter, downloads: Path) -> list[Found]:
    """Returns local copies of a remote source's files, fetching those that are missing or have changed."""
    choice = [options.config, options.split or "train"] if hub.is_data_set(url) else []
    folder = downloads.absolute() / _digest(url, *choice)
    copies = _read_index(folder)
    try:
        listed = list_remote(url, options, reporter, retry=not copies)
    except InputError as error:
        if not copies:
            raise
        reporter.notice(f"{str(error).splitlines()[0]} Using the copy downloaded earlier.")
        return copies
    index = []
    for name, relative, remote in listed:
        assert isinstance(remote, Remote)
        # A Hub URL changes with every commit to the data set, but its version only with the file.
        path = folder / _digest(name, remote.size, remote.version)
        if not Found(name, relative, path).hidden and not _is_whole(path, remote.size):
            _publish(path, _with_progress(remote, reporter))
        index.append([name, relative, path.name])
    current = [Found(name, relative, folder / stored) for name, relative, stored in index]
    if current != copies:
        _publish(folder / _INDEX, [json.dumps(index).encode()])
        _remove_unused(folder, {_INDEX, *(stored for _, _, stored in index)})
    return current


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _is_whole(path: Path, size: int | None) -> bool:
    return path.is_file() and size in (None, path.stat().st_size)


def _read_index(folder: Path) -> list[Found]:
    """Returns the source's files if all of them are here, and otherwise none."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        copies = [Found(name, relative, folder / stored) for name, relative, stored in index]
    except (OSError, ValueError, TypeError):
        return []
    whole = all(copy.hidden or (isinstance(copy.location, Path) and copy.location.is_file()) for copy in copies)
    return copies if whole else []


def _with_progress(remote: Remote, reporter: Reporter) -> Iterator[bytes]:
    received = 0
    reported_at = 0.0
    for chunk in remote_chunks(remote, 0, reporter):
        received += len(chunk)
        if time.monotonic() - reported_at > 0.1:
            reported_at = time.monotonic()
            reporter.progress(received / remote.size if remote.size else None)
        yield chunk


def _publish(path: Path, chunks: Iterable[bytes]) -> None:
    """Writes the chunks to a file that appears only once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as staging, staging.open("wb") as stream:
            stream.writelines(chunks)
    except OSError as error:
        if isinstance(error, PermissionError) and path.is_file():
            return  # Windows can't replace a file that the job which won the race has open.
        raise LmkilnError(
            f"A download could not be saved in {path.parent}: {error.strerror or error}.\n"
            "Make room there, or set LMKILN_CACHE to another folder."
        ) from None


def _remove_unused(folder: Path, used: set[str]) -> None:
    """Removes older versions, and what killed jobs left. Recent files may belong to a job that is still running."""
    for path in folder.iterdir():
        with suppress(OSError):
            if path.name not in used and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                remove(path)
