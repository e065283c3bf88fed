"""Writing files so that a kill at any moment leaves the old one or the new one, on any platform."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

STAGING_PREFIX = ".staging-"


def cache_folder() -> Path:
    return Path(os.environ.get("LMKILN_CACHE") or platformdirs.user_cache_dir("lmkiln")).expanduser()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left staged. Only for a folder that nobody else is writing."""
    for path in folder.glob(STAGING_PREFIX + "*"):
        remove(path)


def discard(path: Path) -> None:
    """Delete a folder so that it is never seen half deleted under its own name."""
    doomed = _staging_path(path)
    with suppress(FileNotFoundError):
        _rename(path, doomed)
    remove(doomed)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, then flush it and rename it to `target`."""
    staging = _staging_path(target)
    try:
        yield staging
        for path in [*staging.rglob("*"), staging] if staging.is_dir() else [staging]:
            _flush(path)
        if target.is_dir():
            discard(target)
        _rename(staging, target)
        _flush(target.parent)
    finally:
        remove(staging)


@contextmanager
def written(path: Path) -> Iterator[BinaryIO]:
    """A user's output file, which replaces an earlier one only once it is complete."""
    if path.exists() and not path.is_file():  # Such as a pipe.
        with path.open("wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path) as staging, staging.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_bytes(text.encode("utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def name_for(*parts: Any) -> str:
    """A short hash of plain values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def folder_size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another job may rename a file while we look.
            total += path.stat().st_size if path.is_file() else 0
    return total


def _staging_path(target: Path) -> Path:
    return target.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex[:12]}")


def _flush(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # Windows and some network file systems can't sync a folder.
            _sync(path, os.O_RDONLY)
    else:
        _sync(path, os.O_RDWR)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename(source: Path, target: Path) -> None:
    # On Windows a virus scanner or a reader may hold a new file for a moment.
    for pause in (0.05, 0.2, 1.0):
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    source.replace(target)
