"""Publishes a folder that users also put files in: a run's model, or an export.

The folder itself never moves, and each file in it is replaced by one rename. So a model is there at every moment,
and so are the user's licence and `.git`. The new files wait in the folder, whole, until all have been moved. After
a kill, whoever next uses the folder moves the rest.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmkiln.util.files.atomic import (
    copy_permissions,
    files_in,
    flush,
    remove,
    remove_if_empty,
    remove_leftovers,
    rename,
    set_aside,
    staged_folder,
    write_json,
)
from lmkiln.util.files.contents import sampled_checksum
from lmkiln.util.files.provenance import FOLDER_RECORD, is_inside, record_of

_INCOMING = ".lmkiln-incoming"


@contextmanager
def published(
    folder: Path, notice: Callable[[str], None], unrecorded: Collection[str] = (), *, is_update: bool = False
) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then take the place of those that lmkiln last published in `folder`.

    A file of the user's that is in the way is kept under another name, with a notice. Folders of format version 1
    have no record, so the caller names in `unrecorded` the files that it knows to be lmkiln's. With `is_update`,
    the files that were published before and are not written again stay.
    """
    folder = Path(os.path.realpath(folder))
    remove_leftovers(folder.parent, of=folder)
    is_new = not folder.exists()
    if not is_new:
        finish_publishing(folder)
        remove_leftovers(folder)
    with staged_folder(folder if is_new else folder / _INCOMING) as staging:
        yield staging
        record = {file.relative_to(staging).as_posix(): sampled_checksum(file) for file in files_in(staging)}
        staying = record_of(folder) if is_update else None
        write_json(staging / FOLDER_RECORD, (staying or {}) | record)
        if not is_new:
            _keep_what_is_in_the_way(folder, record, unrecorded, notice)
    finish_publishing(folder)


def _keep_what_is_in_the_way(
    folder: Path, record: dict[str, str], unrecorded: Collection[str], notice: Callable[[str], None]
) -> None:
    """Sets aside each file that would be replaced, unless it is as lmkiln wrote it or will write it."""
    earlier = record_of(folder)
    for name, new_checksum in record.items():
        path = folder / name
        if not path.exists() or (earlier is None and name in unrecorded):
            continue
        if path.is_file() and sampled_checksum(path) in (new_checksum, (earlier or {}).get(name)):
            continue
        aside = set_aside(path, copy=path.is_file())  # A copy, so that the model stays whole meanwhile.
        notice(f"{path} may hold changes of yours, so it is kept as {aside.name}.")


def finish_publishing(folder: Path) -> None:
    """Moves any waiting files into place. It can be repeated after a kill, and by several processes at once."""
    incoming = folder / _INCOMING
    if incoming.is_symlink():
        return
    record = record_of(incoming)
    if record is not None:
        for name in (record_of(folder) or {}).keys() - record.keys():
            remove(folder / name)
        for name in [*record, FOLDER_RECORD]:
            if is_inside(folder, name):
                with suppress(FileNotFoundError):
                    _move(incoming / name, folder / name)
        flush(folder)
    for inner in [*sorted(incoming.rglob("*"), reverse=True), incoming]:
        remove_if_empty(inner)


def _move(source: Path, target: Path) -> None:
    if not source.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        copy_permissions(target.stat(), source)
    rename(source, target)
