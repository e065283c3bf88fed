"""Imports a user's own classes, only from a place that the user named and never because a folder says so.

A class's name is PLACE:Class, where the place is a .py file or a module.
"""

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from lmkiln.util.errors import InputError, LmkilnError, did_you_mean
from lmkiln.util.files import cache_folder, checksum, name_for, read_json, write_json

T = TypeVar("T")
IN_THIS_PROCESS = "__main__"  # The place of a class that no other process can import.
_NAME = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)", re.DOTALL)
_modules: dict[str, ModuleType] = {}  # By absolute path or module name.
_given: dict[str, ModuleType] = {}  # Those of classes that were given from Python, which are not imported again.
_classes: dict[str, type] = {}  # Those that only this process has.
_places: set[Path] = set()  # Whatever is raised in these files or folders is the user's own error.


def is_own(name: str | None) -> bool:
    """Tells whether this names a user's own class, and not a built-in task or architecture."""
    return bool(name and _NAME.fullmatch(name))


def place_of(name: str) -> str:
    """Returns the file or module in a class's name."""
    return name.rpartition(":")[0]


def short(name: str) -> str:
    """Returns a class's name without its folder, as it is stored and shown. Other names are returned as they are."""
    return Path(name).name if is_own(name) else name


def anchored(place: str) -> str:
    """Returns a file's absolute path, or a module's name as it is."""
    if not place.endswith(".py"):
        return place
    if not (path := Path(place).expanduser()).is_file():
        raise InputError(f"There is no file {place}.{did_you_mean(place, map(str, path.parent.glob('*.py')))}")
    return str(path.absolute())


def name_of(kind: type) -> str:
    """Returns the name by which another process finds this class, or if none can, by which this one does."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if module and file and kind.__module__ != "__main__" and getattr(module, kind.__name__, None) is kind:
        place = kind.__module__ if "." in kind.__module__ else str(Path(file).absolute())
        _given[place] = module
        _modules[place] = module
    else:
        place = IN_THIS_PROCESS
        _classes[f"{place}:{kind.__name__}"] = kind
    return f"{place}:{kind.__name__}"


def allow(places: Iterable[str]) -> None:
    """Imports these files and modules. They take the place of any with their names that an earlier call allowed."""
    named = [anchored(place) for place in places if place != IN_THIS_PROCESS]
    names = {Path(place).name for place in named}
    for earlier in [place for place in _modules if Path(place).name in names]:
        del _modules[earlier]
    for place in named:
        if place in _given:
            _modules[place] = _given[place]
        elif place.endswith(".py"):
            _modules[place] = _import_file(Path(place))
        else:
            _modules[place] = _import_module(place)


def _import_file(file: Path) -> ModuleType:
    """Imports the file under a name made from its path and content, so that an edited file is imported anew."""
    name = f"lmkiln_own_{name_for(str(file), checksum(file))}"
    if name not in sys.modules:
        _places.add(file)
        sys.path.append(str(file.parent))  # For its neighbours. Last, so that none hides a library.
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    top = importlib.util.find_spec(name.partition(".")[0])
    if top and top.name != "lmkiln":
        _places.update(map(Path, top.submodule_search_locations or [top.origin or name]))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"There is no module {name}. Install it, or name a file, as in my.py:MyTask.") from None


def find(name: str, parent: type[T], wanted: str) -> type[T]:
    """Returns the class of this name from the code that has been allowed. `wanted` describes `parent` in errors.

    It looks in the file that `name` gives. If that has moved, or `name` is short, it looks in those of that name.
    """
    place, _, attribute = short(name).rpartition(":")
    namesakes = [module for path, module in _modules.items() if Path(path).name == place]
    modules = [_modules[place_of(name)]] if place_of(name) in _modules else namesakes
    if name not in _classes and not modules:
        fix = "give that class again from Python" if place == IN_THIS_PROCESS else f"add: --code {place_of(name)}"
        raise InputError(
            f"This needs {short(name)}, and lmkiln runs code only when you name it. If you trust it, {fix}"
        )
    found = [getattr(module, attribute) for module in modules if hasattr(module, attribute)]
    if name in _classes:
        found.append(_classes[name])
    if not found:
        raise InputError(f"{place} has no class {attribute}.{did_you_mean(attribute, vars(modules[0]))}")
    for kind in found:
        if isinstance(kind, type) and issubclass(kind, parent):
            return kind
    raise InputError(f"{short(name)} must be a subclass of {wanted}.")


def own_error(error: BaseException | None) -> LmkilnError | None:
    """Returns an error with the traceback from where it enters the user's code, or None if it never does."""
    while error:
        frames = traceback.extract_tb(error.__traceback__)
        files = [frame.filename for frame in frames]
        if isinstance(error, SyntaxError):  # The file that failed to compile has no frame.
            files.append(error.filename or "")
        is_own_file = [any(Path(file).is_relative_to(place) for place in _places) for file in files]
        if any(is_own_file) and not isinstance(error, LmkilnError):
            lines = traceback.format_list(frames[is_own_file.index(True) :]) + traceback.format_exception_only(error)
            return LmkilnError("Your code failed.\nTraceback (most recent call last):\n" + "".join(lines).rstrip())
        error = error.__cause__
    return None


def remember(run: Path, places: list[str]) -> None:
    """Notes in the user's cache which code they named, so that they can resume the run without naming it again."""
    if places:
        with suppress(OSError):
            _record_file(run).parent.mkdir(parents=True, exist_ok=True)
            write_json(_record_file(run), {place: _version(place) for place in places})


def remembered(run: Path) -> list[str]:
    """Returns the code that the user named for this run, except any file that has changed since."""
    try:
        return [place for place, version in read_json(_record_file(run)).items() if version == _version(place)]
    except (OSError, ValueError):
        return []


def _record_file(run: Path) -> Path:
    return cache_folder() / "named-code" / f"{name_for(str(run.resolve()))}.json"


def _version(place: str) -> str:
    return checksum(Path(place)) if place.endswith(".py") else ""
