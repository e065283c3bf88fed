"""Makes the paths in a run's options absolute, and finds them again after the project has moved."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lmkiln.config.languages import split_language
from lmkiln.config.loader import build, flatten, keys_naming
from lmkiln.config.options import TrainOptions
from lmkiln.config.values import TRAINED_TOKENIZERS
from lmkiln.runs.folder import RunFolder
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.util import own_code

DATA_OPTIONS = keys_naming(AllOptions, "data", "validation data")
MODEL_OPTIONS = keys_naming(AllOptions, "model")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def anchored(options: TrainOptions) -> TrainOptions:
    """Returns the options with absolute paths, so that the run can be resumed from any folder."""
    paths = _changed_paths(options, lambda name: str(Path(name).expanduser().absolute()))
    for key, name in (("task", options.task), ("model.arch", options.model.arch)):
        if name and own_code.is_own(name):
            paths[key] = f"{own_code.anchored(own_code.place_of(name))}:{name.rpartition(':')[2]}"
    return build(AllOptions, options.model_dump(exclude_unset=True), paths)


def relocated(run: RunFolder) -> TrainOptions:
    """Returns the run's options, with each path that has moved along with the run's folder at its new place.

    What is found there is still checked against the run's record of its data and its base model.
    """
    options = run.options()
    old_place = run.marked_path()
    if old_place is None:
        return options

    def found_again(name: str) -> str:
        if _exists(name) or Path(name).anchor != old_place.anchor:
            return name
        moved = os.path.normpath(run.path.absolute() / os.path.relpath(name, old_place))
        return moved if _exists(moved) else name

    return build(AllOptions, options.model_dump(exclude_unset=True), _changed_paths(options, found_again))


def reading_from_run(options: TrainOptions, given: Sequence[Path], run: RunFolder) -> TrainOptions:
    """Returns the options with the run's own copy in place of each of these temporary files."""
    copies = {str(file): str(run.path.absolute() / file.name) for file in given}
    paths = _changed_paths(options, lambda name: copies.get(name, name))
    return build(AllOptions, options.model_dump(exclude_unset=True), paths)


def is_moved(before: str | None, now: str | None) -> bool:
    """Tells whether `now` may be the model or tokenizer that is no longer at `before`."""
    if not (before and now and Path(before).is_absolute()):
        return False
    return Path(before).name == Path(now).name and not _exists(before)


def _exists(name: str) -> bool:
    """Tells whether a path, or a pattern of paths, names anything."""
    return os.path.lexists(name) or any(glob.iglob(name, recursive=True))  # noqa: PTH207 - It is absolute.


def _changed_paths(options: TrainOptions, change: Callable[[str], str]) -> dict[str, Any]:
    """Applies `change` to each local path of data, a model or a tokenizer, and returns those options by name."""
    has_languages = options.task not in TASKS or "language" in TASKS[options.task].options.model_fields

    def source(name: str) -> str:
        language, place = split_language(name)
        if has_languages and language:
            return f"{language}={source(place)}"
        return name if _URL.match(name) else change(name)

    given = flatten(AllOptions, options.model_dump())
    paths: dict[str, Any] = {key: list(map(source, given[key])) for key in DATA_OPTIONS if given[key]}
    for key in MODEL_OPTIONS:
        name = given.get(key)
        if name and name not in ("bytes", *TRAINED_TOKENIZERS):
            path = Path(name).expanduser()
            if path.is_absolute() or path.exists():  # Anything else is a name on the Hub.
                paths[key] = change(name)
    return paths
