"""Reads and hashes the files that lmkiln stores."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from lmkiln.util.errors import InputError

_RESTORE_IT = "Restore it from a copy."
# Records of published folders hold checksums made with these, so they can't change.
_SAMPLES = 64
_SAMPLE_BYTES = 1 << 18


class DamagedFile(InputError, ValueError):
    """A stored file doesn't hold what was written to it."""

    def __init__(self, path: Path, cause: str, advice: str) -> None:
        super().__init__(f"{path} is damaged ({cause}). {advice}")
        self.cause = cause


def cache_folder() -> Path:
    """Returns LMKILN_CACHE, or else the platform's folder for a user's caches."""
    return Path(os.environ.get("LMKILN_CACHE") or platformdirs.user_cache_dir("lmkiln")).expanduser()


@contextmanager
def reading(path: Path, advice: str = _RESTORE_IT) -> Iterator[None]:
    """Names the file as damaged if its content can't be parsed, or lacks what the block takes from it."""
    try:
        yield
    except DamagedFile as error:
        raise DamagedFile(path, error.cause, advice) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise DamagedFile(path, cause, advice) from None


def read_json(path: Path) -> Any:
    content = path.read_bytes()
    with reading(path):
        return json.loads(content)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_checksum(path: Path) -> str:
    """Hashes a file of up to 16 MB whole. Of a larger one, such as weights, it hashes the size and even samples."""
    size = path.stat().st_size
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return checksum(path)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def name_for(*parts: Any) -> str:
    """Returns a short hash of plain values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def folder_size(folder: Path) -> int:
    """Returns the bytes in all the files below the folder."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another job may rename a file while we look.
            total += path.stat().st_size if path.is_file() else 0
    return total
