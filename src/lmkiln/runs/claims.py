"""Keeps a folder to one live run. A claim ends with its process, however that ends."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import psutil

from lmkiln.util.errors import InputError
from lmkiln.util.files import read_json, remove, write_json

_HEARTBEAT_SECONDS = 10
_STALE_SECONDS = 60  # A claim from another machine lapses after this long without a heartbeat.
_START_TIME_TOLERANCE = 2  # The start time tells a process from a later one with its id, but is not exact.


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Holds the folder within the block, or raises an error if a live run holds it.

    The system's lock decides where locks work. The owner file names the holder, and decides elsewhere.
    """
    lock = filelock.FileLock(folder / ".lock")
    owner_file = folder / ".owner"
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not isinstance(lock, filelock.SoftFileLock):
            raise _in_use(folder, _live_owner(owner_file)) from None
    except (OSError, NotImplementedError):  # This file system has no locks.
        pass
    released = threading.Event()
    try:
        # Some network file systems honour a lock only on the machine that took it.
        owner = _live_owner(owner_file)
        if owner and (not lock.is_locked or owner["host"] != socket.gethostname()):
            raise _in_use(folder, owner)
        write_json(owner_file, _this_process_as_owner(folder))
        threading.Thread(target=_keep_fresh, args=(owner_file, released), daemon=True, name="heartbeat").start()
        try:
            yield
        finally:
            released.set()
            remove(owner_file)
    finally:
        lock.release()


def is_claimed(folder: Path) -> bool:
    return _live_owner(folder / ".owner") is not None


def _this_process_as_owner(folder: Path) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "folder": str(folder.resolve()),
        "inode": folder.stat().st_ino,
    }


def _keep_fresh(owner_file: Path, released: threading.Event) -> None:
    while not released.wait(_HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(owner_file)


def _live_owner(owner_file: Path) -> dict[str, Any] | None:
    """Returns the owner file's content if its process is still alive."""
    with suppress(OSError, ValueError, KeyError, psutil.Error):
        owner: dict[str, Any] = read_json(owner_file)
        if _is_a_copy(owner, owner_file.parent):
            return None
        if owner["host"] != socket.gethostname():
            return owner if time.time() - owner_file.stat().st_mtime < _STALE_SECONDS else None
        process = psutil.Process(owner["pid"])
        is_same_process = abs(process.create_time() - owner["started"]) < _START_TIME_TOLERANCE
        if is_same_process and process.status() != psutil.STATUS_ZOMBIE:
            return owner
    return None


def _is_a_copy(owner: dict[str, Any], folder: Path) -> bool:
    """Tells whether the owner file came here with a copy of the claimed folder.

    Both path and inode must differ, since the same folder may be mounted elsewhere, or where inodes don't last.
    """
    return "inode" in owner and owner["inode"] != folder.stat().st_ino and owner["folder"] != str(folder.resolve())


def _in_use(folder: Path, owner: dict[str, Any] | None) -> InputError:
    who = f" (process {owner['pid']} on {owner['host']})" if owner else ""
    elsewhere = owner and owner["host"] != socket.gethostname()
    wait = f" If that machine has died, its claim lapses within {_STALE_SECONDS} s." if elsewhere else ""
    return InputError(f"{folder} is in use by a live run{who}. Stop that one, or give another --out.{wait}")
