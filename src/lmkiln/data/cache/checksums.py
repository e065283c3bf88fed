"""The checksums of a cache entry's files: recording them, and finding the files that are damaged.

An entry of up to 256 MB is checked whole. Reading all of a larger one would hold up every start, so there it is each
file that has changed since the last check, and a random 256 MB of the rest.
"""

import os
import random
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from lmkiln.data.cache.manifest import BOOKKEEPING, MANIFEST_FILE, Manifest
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, read_json

_SAMPLED_BYTES = 256_000_000
_READ_AT_ONCE = 2**20
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile)

Names = tuple[str, ...]  # Of files that are checked together, as one run of bytes.
Checksums = dict[Names, int]
ShardChecksums = Callable[[Manifest], Checksums]  # Reads the checksums that an entry's builder recorded itself.


def checksums_of(folder: Path, manifest: Manifest, shard_checksums: ShardChecksums, reporter: Reporter) -> Manifest:
    """Returns the checksums of a new entry's other files, and of the values in its manifest."""
    covered = {*BOOKKEEPING, *(name for names in shard_checksums(manifest) for name in names)}
    paths = (path for path in folder.glob("[!.]*") if path.is_file() and path.name not in covered)
    files = {path.name: crc_of([path], reporter) for path in paths}
    facts = {name: name_for(value) for name, value in manifest.items()}
    return {"files": files, "facts": facts}


def crc_of(files: Iterable[Path], reporter: Reporter) -> int:
    """Returns the CRC-32 of the files' bytes, end to end."""
    crc = 0
    for path in files:
        with path.open("rb") as file:
            while content := file.read(_READ_AT_ONCE):
                crc = zlib.crc32(content, crc)
        reporter.progress()
    return crc


def looks_whole(file: Path) -> bool:
    """Judges a file by its format, where it has no checksum: in an unfinished entry, or one of the first release."""
    with suppress(*_UNREADABLE):
        if file.suffix in (".json", ".texts"):
            read_json(file)
            return True
        if file.suffix == ".npz":
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        if file.suffix == ".npy":  # Only the vector of a text with no known word is all zeros, and few in a row are.
            return bytes(16384) not in np.load(file).tobytes()
        with file.open("rb") as opened:
            start = opened.read(64)
        return any(start) or not start
    return False


def damaged_files(folder: Path, manifest: Manifest, shard_checksums: ShardChecksums, reporter: Reporter) -> list[str]:
    """Returns the names of an entry's damaged files. If any that is checked is damaged, all are checked."""
    try:
        expected = _expected(manifest, shard_checksums)
        chosen, has_changed = _due_for_a_check(folder, list(expected))
    except _UNREADABLE:
        return [MANIFEST_FILE]

    def is_whole(names: Names) -> bool:
        with suppress(OSError):
            if expected[names] is None:
                return looks_whole(folder / names[0])
            return crc_of([folder / name for name in names], reporter) == expected[names]
        return False

    if not all(map(is_whole, chosen)):
        return [name for names in expected if not is_whole(names) for name in names] or [MANIFEST_FILE]
    if has_changed:  # Such as by being copied. The manifest's time says when the files were last found whole.
        with suppress(OSError):
            os.utime(folder / MANIFEST_FILE)
    return []


def _expected(manifest: Manifest, shard_checksums: ShardChecksums) -> dict[Names, int | None]:
    """Returns each file's checksum, or None where none was recorded. Raises ValueError for a manifest that is wrong."""
    recorded = manifest.get("checksums", {"files": {}, "facts": {}})
    if any(name_for(manifest[name]) != digest for name, digest in recorded["facts"].items()):
        raise ValueError("the manifest has changed")
    shards = shard_checksums(manifest)
    covered = {name for names in shards for name in names}
    others = [name for name in {**manifest["sizes"], **recorded["files"]} if name not in covered]
    if any(name.removesuffix(".bin").isdecimal() for name in others):
        raise ValueError("the manifest has lost a shard")
    return {**shards, **{(name,): recorded["files"].get(name) for name in others}}


def _due_for_a_check(folder: Path, candidates: list[Names]) -> tuple[list[Names], bool]:
    """Returns the files to check this time, and whether any of them has changed since the last check."""
    last_check = _changed_at((folder / MANIFEST_FILE).stat())
    changed = []
    sampled = []
    sampled_bytes = 0
    for names in random.Random().sample(candidates, len(candidates)):
        found = [(folder / name).stat() for name in names]
        if max(map(_changed_at, found)) > last_check:
            changed.append(names)
        elif sampled_bytes < _SAMPLED_BYTES:
            sampled.append(names)
            sampled_bytes += sum(each.st_size for each in found)
    return changed + sampled, bool(changed)


def _changed_at(status: os.stat_result) -> int:
    return max(status.st_mtime_ns, status.st_ctime_ns)  # A program can put the first back, but not the second.
