"""One live run to a folder. A claim ends with its process, however that ends."""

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

_HEARTBEAT_SECONDS, _STALE_SECONDS = 10, 60


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """The system's lock settles it where locks work. The owner file names the holder, and settles it elsewhere."""
    lock, owner_file = filelock.FileLock(folder / ".lock"), folder / ".owner"
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not isinstance(lock, filelock.SoftFileLock):
            raise _in_use(folder, _live_owner(owner_file)) from None
    except (OSError, NotImplementedError):
        pass
    released = threading.Event()
    try:
        # Some network file systems honour a lock only on the machine that took it.
        if (owner := _live_owner(owner_file)) and (not lock.is_locked or owner["host"] != socket.gethostname()):
            raise _in_use(folder, owner)
        me = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        write_json(owner_file, me | {"folder": str(folder.resolve()), "inode": folder.stat().st_ino})
        threading.Thread(target=_beat, args=(owner_file, released), daemon=True, name="heartbeat").start()
        try:
            yield
        finally:
            released.set()
            remove(owner_file)
    finally:
        lock.release()


def is_claimed(folder: Path) -> bool:
    return _live_owner(folder / ".owner") is not None


def _beat(owner_file: Path, released: threading.Event) -> None:
    while not released.wait(_HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(owner_file)


def _live_owner(owner_file: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, psutil.Error):
        owner: dict[str, Any] = read_json(owner_file)
        if _is_a_copy(owner, owner_file.parent):
            return None
        if owner["host"] != socket.gethostname():
            return owner if time.time() - owner_file.stat().st_mtime < _STALE_SECONDS else None
        process = psutil.Process(owner["pid"])
        if abs(process.create_time() - owner["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return owner
    return None


def _is_a_copy(owner: dict[str, Any], folder: Path) -> bool:
    """Either fact shows the claimed folder: it may be mounted elsewhere, or where inode numbers don't last."""
    return "inode" in owner and owner["inode"] != folder.stat().st_ino and owner["folder"] != str(folder.resolve())


def _in_use(folder: Path, owner: dict[str, Any] | None) -> InputError:
    who = f" (process {owner['pid']} on {owner['host']})" if owner else ""
    elsewhere = owner and owner["host"] != socket.gethostname()
    wait = f" If that machine has died, its claim lapses within {_STALE_SECONDS} s." if elsewhere else ""
    return InputError(f"{folder} is in use by a live run{who}. Stop that one, or give another --out.{wait}")
