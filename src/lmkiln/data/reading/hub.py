"""Which files make up one split of a Hub data set. They are then read like any other remote files."""

import glob
import re
from pathlib import Path

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.object_stores import list_objects, object_store_errors
from lmkiln.data.reading.types import Found
from lmkiln.util.errors import InputError, did_you_mean, import_extra

_DATA_SET = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?")


def is_data_set(url: str) -> bool:
    """Tells whether the URL names a whole data set, rather than files in one."""
    return bool(_DATA_SET.fullmatch(url)) and not glob.has_magic(url)


def list_split(url: str, options: ReadOptions) -> list[Found]:
    """Returns the files of the split and configuration that the options choose."""
    datasets = import_extra("datasets", "datasets", f"Reading {url}")
    name, revision = _DATA_SET.findall(url)[0]
    if Path(name).is_dir():
        raise InputError(f"The local folder {name} would be read in place of {url}. Run from another folder.")
    with object_store_errors(url):
        try:
            builder = datasets.load_dataset_builder(name, options.config, revision=revision or None)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"{url}: {error}\nChoose a configuration with --data.config, or name files: {url.rstrip('/')}/*.parquet"
            ) from None
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    split = options.split or "train"
    if split not in splits:
        raise InputError(
            f"{url} has no split {split!r}.{did_you_mean(split, splits)}\n"
            f"Choose one with --data.split: {', '.join(splits)}."
        )
    # The URLs hold the commit, so that a long run reads one version of the data set.
    return [
        Found(re.sub(r"@[^/]+", "", file, count=1), file.split("/", 5)[-1], list_objects(file)[0].location)
        for file in splits[split]
    ]
