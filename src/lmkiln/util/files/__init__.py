"""Reads, writes and deletes files. No other part of lmkiln removes, replaces or renames one."""

from lmkiln.util.files.atomic import (
    move_back,
    remove,
    remove_if_empty,
    remove_leftovers,
    rename,
    set_aside,
    staged,
    staged_folder,
    write_json,
    write_note,
    write_text,
)
from lmkiln.util.files.contents import DamagedFile, cache_folder, checksum, folder_size, name_for, read_json, reading
from lmkiln.util.files.folders import finish_publishing, published
from lmkiln.util.files.outputs import check_output, output_file, written

__all__ = [
    "DamagedFile",
    "cache_folder",
    "check_output",
    "checksum",
    "finish_publishing",
    "folder_size",
    "move_back",
    "name_for",
    "output_file",
    "published",
    "read_json",
    "reading",
    "remove",
    "remove_if_empty",
    "remove_leftovers",
    "rename",
    "set_aside",
    "staged",
    "staged_folder",
    "write_json",
    "write_note",
    "write_text",
    "written",
]
