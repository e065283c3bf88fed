"""Writes and deletes so that a kill at any moment leaves the old file or the new one, on any platform."""

import itertools
import json
import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.util.files.contents import name_for
from lmkiln.util.files.provenance import STAGING_PREFIX, is_cache_entry, is_ours, is_staged


def remove(path: Path) -> None:
    """Deletes a file if lmkiln wrote it, or from a folder all that lmkiln wrote. Anything else stays."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            if is_ours(path):
                path.unlink()
        elif is_staged(path):
            shutil.rmtree(path, ignore_errors=True)
        elif _is_all_ours(path):
            doomed = staging_path(path)  # It must never be seen half deleted under its own name.
            rename(path, doomed)
            shutil.rmtree(doomed, ignore_errors=True)
        else:
            for inner in list(path.iterdir()):
                remove(inner)


def _is_all_ours(folder: Path) -> bool:
    """Tells whether lmkiln wrote every file in the folder."""
    if is_cache_entry(folder) and folder.parent.name == "data":
        return True
    return all(map(is_ours, files_in(folder)))


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def remove_leftovers(folder: Path, of: Path | None = None) -> None:
    """Deletes what killed writers left staged in a folder, or only what they staged for the file `of`.

    Nobody else may be writing that now.
    """
    for path in folder.glob((_staging_stem(of) if of else STAGING_PREFIX) + "*"):
        if is_staged(path):
            remove(path)


def set_aside(path: Path, name: str | None = None, *, copy: bool = False) -> Path:
    """Moves or copies a file or folder to a free name beside it, by default NAME.saved, and returns that."""
    name = name or f"{path.name}.saved"
    choices = (path.with_name(f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    aside = next(each for each in choices if not os.path.lexists(each))
    if copy:
        with staged(aside) as staging:
            shutil.copyfile(path, staging)
        shutil.copystat(path, aside)
    else:
        rename(path, aside)
    return aside


def move_back(aside: Path, path: Path) -> None:
    """Undoes `set_aside`, over the file that lmkiln has written at `path` since."""
    rename(aside, path)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an empty file to fill, then flushes it and renames it to `target`, with the permissions of that."""
    staging = staging_path(target)
    try:
        staging.touch()
        default_permissions = staging.stat()
        if target.exists():  # What is private must not be open to others while it is written.
            copy_permissions(target.stat(), staging, also=stat.S_IRUSR | stat.S_IWUSR)
        yield staging
        flush(staging)
        copy_permissions(target.stat() if target.exists() else default_permissions, staging)
        rename(staging, target)
        flush(target.parent)
    finally:
        remove(staging)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, then flushes it and renames it to `target`, which must not exist."""
    staging = staging_path(target)
    try:
        staging.mkdir()
        yield staging
        # A new folder's mode shows the umask. safetensors ignores that, and lets only the owner read its files.
        file_mode = staging.stat().st_mode & 0o666
        for path in staging.rglob("*"):
            flush(path)
            if path.is_file():
                with suppress(OSError):  # Some file systems have no modes.
                    path.chmod(file_mode)
        flush(staging)
        rename(staging, target)
        flush(target.parent)
    finally:
        remove(staging)


def write_text(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_bytes(text.encode("utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_note(path: Path, value: Any) -> None:
    """Writes JSON that others see whole or not at all, without waiting for the disk. A crash may lose it."""
    staging = staging_path(path)
    staging.write_bytes(json.dumps(value).encode())
    staging.replace(path)


def files_in(folder: Path) -> list[Path]:
    """Lists the files and links below a folder. No link is followed."""
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def copy_permissions(source: os.stat_result, path: Path, also: int = 0) -> None:
    """Gives the path the group and the mode of `source`, and the mode bits in `also`, where the system allows."""
    with suppress(OSError, AttributeError):  # Windows has no groups, and a user can give only their own.
        os.chown(path, -1, source.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(source.st_mode) | also)


def staging_path(target: Path) -> Path:
    """Returns a new hidden name beside the target."""
    return target.with_name(_staging_stem(target) + uuid.uuid4().hex[:12])


def _staging_stem(target: Path) -> str:
    """Returns the start of the target's staging names. It has a hash, since the name itself may be too long."""
    return STAGING_PREFIX + name_for(target.name)[:8]


def flush(path: Path) -> None:
    """Waits until the file, or the folder's list of names, is on the disk."""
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


def rename(source: Path, target: Path) -> None:
    """Renames over any target. It tries again, since on Windows a virus scanner may hold a new file for a moment."""
    for pause in (0.05, 0.2, 1.0):
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    source.replace(target)
