"""Prepared data, named by a hash of all that went into it, and made once.

Every file of an entry is a pure function of the entry's name and is published by rename, the manifest last.
Two builders at once therefore only waste work, and the lock only saves it.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder, folder_size, name_for, read_json, remove, remove_leftovers, write_json
from lmkiln.util.files.provenance import STAGING_PREFIX, is_cache_entry

_LAYOUT_VERSION = 1
_MANIFEST = "manifest.json"
_ABOUT = "about.json"
BOOKKEEPING = (_MANIFEST, _ABOUT)
_PATIENCE_SECONDS = 120  # A builder that writes nothing for this long is taken for frozen.

Manifest = dict[str, Any]


def downloads_folder() -> Path:
    return cache_folder() / "downloads"


def cached(
    kind: str, key: Sequence[Any], about: str, make: Callable[[Path], Manifest], reporter: Reporter
) -> tuple[Path, Manifest]:
    """The entry's folder and manifest. `make` fills the folder, and may find an earlier attempt's files."""
    folder = cache_folder() / "data" / f"{kind}-{name_for(_LAYOUT_VERSION, *key)}"
    if (manifest := _finished(folder, reporter)) is not None:
        return folder, manifest
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't write to the cache at {cache_folder()}: {error.strerror}. Set LMKILN_CACHE to another folder."
        ) from error
    with _turn(folder, reporter):
        if (manifest := _finished(folder, reporter)) is not None:
            return folder, manifest
        write_json(folder / _ABOUT, about)
        manifest = make(folder)
        files = (path for path in folder.glob("[!.]*") if path.name not in BOOKKEEPING)
        manifest["sizes"] = {path.name: path.stat().st_size for path in files}
        write_json(folder / _MANIFEST, manifest)
    return folder, manifest


def _finished(folder: Path, reporter: Reporter) -> Manifest | None:
    if not (folder / _MANIFEST).exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest: Manifest = read_json(folder / _MANIFEST)
        if all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest
    reporter.notice(f"The cache entry {folder.name} was damaged, so it is being made again.")
    remove(folder)
    return None


@contextmanager
def _turn(folder: Path, reporter: Reporter) -> Iterator[None]:
    """Wait while another job visibly builds this entry. Go on without the lock if that fails in any way."""
    lock = filelock.FileLock(folder / ".lock")
    size, patience = -1, _PATIENCE_SECONDS
    while patience > 0 and not (folder / _MANIFEST).exists():
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if size < 0:
                reporter.phase("waiting for another job that is preparing the same data")
            reporter.progress()
            time.sleep(1)
            size, before = folder_size(folder), size
            patience = patience - 1 if size == before else _PATIENCE_SECONDS
        except (OSError, NotImplementedError):
            break
        else:
            break
    try:
        yield
        if lock.is_locked and size < 0:
            _remove_old_leftovers(folder)
    finally:
        lock.release()


def _remove_old_leftovers(folder: Path) -> None:
    with suppress(OSError):
        ages = [time.time() - path.stat().st_mtime for path in folder.glob(STAGING_PREFIX + "*")]
        if min(ages, default=0) > _PATIENCE_SECONDS:  # A fresh one may belong to a builder with no lock.
            remove_leftovers(folder)


def _entry_paths() -> list[Path]:
    groups = ("data", "demo", "downloads", "kernels")
    return sorted(path for group in groups for path in (cache_folder() / group).glob("[!.]*") if is_cache_entry(path))


def _describe(path: Path) -> dict[str, Any]:
    prepared = path.parent.name == "data"
    about = path.parent.name
    with suppress(OSError, ValueError):
        about = read_json(path / _ABOUT) if prepared else about
    return {
        "name": path.name,
        "bytes": folder_size(path) if path.is_dir() else path.stat().st_size,
        "complete": not prepared or (path / _MANIFEST).exists(),
        "about": about,
    }


def list_entries() -> list[dict[str, Any]]:
    return [_describe(path) for path in _entry_paths()]


def clear_entries(names: Sequence[str]) -> list[dict[str, Any]]:
    """Delete the named entries, or with no names all of them. Nothing else in the folder is touched."""
    paths = {path.name: path for path in _entry_paths()}
    for name in names:
        if name not in paths:
            raise InputError(f"The cache has no entry {name}.{did_you_mean(name, paths)} See: lmkiln cache")
    doomed = [paths[name] for name in dict.fromkeys(names)] or list(paths.values())
    cleared = [_describe(path) for path in doomed]
    for path in doomed:
        remove(path)
    return cleared
