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

from lmkiln.data.cache.checksums import ShardChecksums, checksums_of, damaged_files
from lmkiln.data.cache.manifest import ABOUT_FILE, BOOKKEEPING, MANIFEST_FILE, PROGRESS_FILE, Manifest
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder, folder_size, name_for, read_json, remove, remove_leftovers, write_json
from lmkiln.util.files.provenance import STAGING_PREFIX, is_cache_entry

_LAYOUT_VERSION = 1
_PATIENCE_SECONDS = 120  # A builder that writes nothing for this long is taken for frozen.


def downloads_folder() -> Path:
    return cache_folder() / "downloads"


def cached(
    kind: str,
    key: Sequence[Any],
    about: str,
    make: Callable[[Path], Manifest],
    reporter: Reporter,
    shard_checksums: ShardChecksums = lambda _: {},
) -> tuple[Path, Manifest]:
    """Returns an entry's folder and manifest. The entry is checked first, and made if it is missing or damaged.

    `make` fills the folder, and may find an earlier attempt's files there. `shard_checksums` gives the checksums that
    `make` records itself.
    """
    folder = cache_folder() / "data" / f"{kind}-{name_for(_LAYOUT_VERSION, *key)}"
    for _ in range(2):
        manifest = _finished(folder, reporter)
        if manifest is None:
            _create(folder)
            with _build_lock(folder, reporter):
                manifest = _finished(folder, reporter)  # Another job may have made it meanwhile.
                if manifest is None:
                    return folder, _build(folder, about, make, shard_checksums, reporter)
        damaged = damaged_files(folder, manifest, shard_checksums, reporter)
        if not damaged:
            for text in manifest.get("left_out", ()):
                reporter.left_out(text)
            return folder, manifest
        _report_damage(folder, reporter)
        for name in (MANIFEST_FILE, PROGRESS_FILE, *damaged):  # `make` may reuse the files that are whole.
            remove(folder / name)
    raise InputError(f"The cache entry {folder} is damaged, and can't be replaced. Set LMKILN_CACHE to another folder.")


def _create(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't write to the cache at {cache_folder()}: {error.strerror}. Set LMKILN_CACHE to another folder."
        ) from error


def _build(
    folder: Path, about: str, make: Callable[[Path], Manifest], shard_checksums: ShardChecksums, reporter: Reporter
) -> Manifest:
    """Fills the folder, and finishes the entry by writing its manifest, which it returns."""
    write_json(folder / ABOUT_FILE, about)
    with reporter.collecting_left_out() as left_out:
        made = make(folder)
    checksums = checksums_of(folder, made, shard_checksums, reporter)
    sizes = {path.name: path.stat().st_size for path in folder.glob("[!.]*") if path.name not in BOOKKEEPING}
    manifest = {**made, "checksums": checksums, "sizes": sizes, "left_out": list(left_out)}
    write_json(folder / MANIFEST_FILE, manifest)
    return manifest


def _report_damage(folder: Path, reporter: Reporter) -> None:
    reporter.notice(f"The cache entry {folder.name} was damaged, so it is being made again.")


def _finished(folder: Path, reporter: Reporter) -> Manifest | None:
    """Returns the manifest of a finished entry. An entry whose files don't have their recorded sizes is removed."""
    if not (folder / MANIFEST_FILE).exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest: Manifest = read_json(folder / MANIFEST_FILE)
        if all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest
    _report_damage(folder, reporter)
    remove(folder)
    return None


@contextmanager
def _build_lock(folder: Path, reporter: Reporter) -> Iterator[None]:
    """Waits while another job visibly builds this entry. Goes on without the lock if that fails in any way."""
    lock = filelock.FileLock(folder / ".lock")
    size = -1  # The folder's, once this job has had to wait.
    patience = _PATIENCE_SECONDS
    while patience > 0 and not (folder / MANIFEST_FILE).exists():
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if size < 0:
                reporter.phase("waiting for another job that is preparing the same data")
            reporter.progress()
            time.sleep(1)
            before = size
            size = folder_size(folder)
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
    """Removes the half-written files of builders that were killed."""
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
        about = read_json(path / ABOUT_FILE) if prepared else about
    return {
        "name": path.name,
        "bytes": folder_size(path) if path.is_dir() else path.stat().st_size,
        "complete": not prepared or (path / MANIFEST_FILE).exists(),
        "about": about,
    }


def list_entries() -> list[dict[str, Any]]:
    """Returns each entry's name, size, state and description."""
    return [_describe(path) for path in _entry_paths()]


def clear_entries(names: Sequence[str]) -> list[dict[str, Any]]:
    """Deletes the named entries, or with no names all of them. Nothing else in the folder is touched."""
    paths = {path.name: path for path in _entry_paths()}
    for name in names:
        if name not in paths:
            raise InputError(f"The cache has no entry {name}.{did_you_mean(name, paths)} See: lmkiln cache")
    doomed = [paths[name] for name in dict.fromkeys(names)] or list(paths.values())
    cleared = [_describe(path) for path in doomed]
    for path in doomed:
        remove(path)
    return cleared
