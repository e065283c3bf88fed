"""Expanding a local path, folder or glob."""

import functools
import glob
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from lmkiln.data.reading.types import Found, is_hidden
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.files.provenance import belongs_to_a_run, is_cache_entry


def list_local(source: str) -> list[Found]:
    """Returns the files that a path, folder or glob names."""
    path = Path(source) if _exists(Path(source)) else Path(os.path.expanduser(source))  # noqa: PTH111
    try:
        if path.is_file():
            return [Found(source, "", path.absolute())]
        if path.is_dir():
            return list(_found(_walk(path, set()), path))
        if path.exists():
            raise InputError(f"{source} is a pipe or a device, which can't be read twice. Save it as a file.")
        if glob.has_magic(source):
            return _expand(source, path)
    except OSError as error:
        raise InputError(f"{error.filename or source} could not be read: {error.strerror or error}.") from None
    raise InputError(f"{source} does not exist.{_nearest_spelling(path)}")


def without_our_files(found: list[Found], known: Collection[str]) -> tuple[list[Found], int]:
    """Leaves out what runs and the cache keep below a source, which changes as they go. Also returns how many."""

    @functools.cache
    def is_ours(path: Path, depth: int) -> bool:
        if belongs_to_a_run(path) or (path.parent.name != "demo" and is_cache_entry(path)):
            return True
        return depth > 1 and is_ours(path.parent, depth - 1)

    def is_kept(entry: Found) -> bool:
        assert isinstance(entry.location, Path)
        if not entry.relative or (entry.name in known and not entry.hidden):
            return True
        return not is_ours(entry.location, entry.relative.count("/") + 1)

    kept = list(filter(is_kept, found))
    return kept, len(found) - len(kept)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises on names that are too long or forbidden


def _found(paths: Iterator[Path], root: Path) -> Iterator[Found]:
    return (Found(str(path), path.relative_to(root).as_posix(), path.absolute()) for path in paths)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yields the files below a folder. A hidden folder is one entry, and no folder is entered twice."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    # Real folders go first, so that files keep their own names when a link leads to them too.
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path.name)):
        if path.is_dir() and not is_hidden(path.name):
            yield from _walk(path, visited)
        else:
            yield path


def _expand(source: str, pattern: Path) -> list[Found]:
    """Returns the files that match a glob, and those in the folders that match it."""
    # The part that exists is literal, even if it holds brackets.
    root = next((parent for parent in pattern.parents if _exists(parent)), Path())
    matches = _match(root, pattern.relative_to(root).parts, set())
    visited: set[Path] = set()
    paths: list[Path] = []
    for path in matches:
        if path.is_dir() and not is_hidden(path.name):
            paths += _walk(path, visited)
        else:
            paths.append(path)
    files = dict.fromkeys(paths)
    if not files:
        raise InputError(f"No file matches {source}.{_nearest_spelling(pattern)}")
    found = list(_found(iter(files), root))
    if any(is_hidden(part) for part in pattern.relative_to(root).parts):
        # The pattern asks for hidden names, so they aren't skipped.
        return [entry._replace(relative="_" + entry.relative.replace("/", "/_")) for entry in found]
    return found


def _match(path: Path, parts: tuple[str, ...], visited: set[Path]) -> Iterator[Path]:
    """Yields a pattern's matches as glob.glob does, whose `**` would follow a symbolic link loop and list its files
    many times.
    """
    if not parts:
        yield path
    elif not path.is_dir():
        return
    elif parts[0] != "**":
        for name in sorted(glob.glob(parts[0], root_dir=path, include_hidden=len(parts) == 1)):  # noqa: PTH207
            yield from _match(path / name, parts[1:], visited)
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        yield from _match(path, parts[1:], visited)
        for child in sorted(path.iterdir()):
            if not is_hidden(child.name):
                yield from _match(child, parts, visited)


def _nearest_spelling(path: Path) -> str:
    """Returns a suggestion for the first part of the path that is missing, or ""."""
    missing = next((part for part in (*reversed(path.parents), path) if not _exists(part)), path)
    try:
        names = [sibling.name for sibling in missing.parent.iterdir() if sibling.name != missing.name]
    except OSError:
        return ""
    suggestion = did_you_mean(missing.name, names)
    nearest = next((name for name in names if suggestion.endswith(f" mean {name}?")), None)
    return f" Did you mean {missing.parent / nearest / path.relative_to(missing)}?" if nearest else ""
