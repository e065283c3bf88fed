"""The page that a command's --help prints. That of `train` or `prepare` follows the task."""

import shutil
import textwrap
from collections.abc import Sequence

from lmkiln.cli.catalog import COMMANDS
from lmkiln.cli.flags import Flag, flags_of
from lmkiln.util import own_code

# Most runs need no other options than these, so they come first.
_COMMON = ("budget", "out", "base", "valid", "model.size", "batch_tokens", "data.column", "device", "config", "dry_run")
_TEXT_COLUMN = 28
_WIDEST_PAGE = 120  # A pipe gets this width too.


def help_page(name: str, arguments: Sequence[str]) -> str:
    """Returns the page of a command, given the positional arguments that were typed with --help."""
    command = COMMANDS[name]
    if command.takes_task:
        return _task_page(name, arguments[0]) if arguments else _page_of_tasks(name)
    usage = " ".join(filter(None, ["Usage: lmkiln", name, command.usage, "[options]"]))
    return "\n\n".join([usage, command.summary, *_sections_by_group(flags_of(command), "Options")])


def flags_for_task(name: str, task: str) -> list[Flag]:
    """Returns the command's flags, without those that a built-in task would refuse."""
    # The registry is slow to import, so only the commands that take a task do so.
    from lmkiln.tasks import TASKS
    from lmkiln.tasks.options import particular_options

    flags = flags_of(COMMANDS[name])
    if task not in TASKS:
        return flags
    refused = {key for spec in TASKS.values() for key in particular_options(spec)}
    refused -= set(particular_options(TASKS[task]))
    return [flag for flag in flags if flag.key not in refused]


def _page_of_tasks(name: str) -> str:
    from lmkiln.tasks import TASKS

    tasks = [_row(task, spec.summary) for task, spec in TASKS.items()]
    tasks.append(_row("FILE.py:Class", "A task of your own."))
    parts = [
        f"Usage: lmkiln {name} TASK DATA... [options]",
        *([COMMANDS[name].summary] if name == "sweep" else []),
        "\n".join(["Tasks:", *tasks]),
        _common_section(flags_of(COMMANDS[name])),
        f"For all of a task's options: lmkiln {name} TASK --help",
    ]
    return "\n\n".join(parts)


def _task_page(name: str, task: str) -> str:
    from lmkiln.config.loader import fields_of
    from lmkiln.config.options import TrainOptions
    from lmkiln.tasks import AllOptions, find_task
    from lmkiln.tasks.options import particular_options

    flags = flags_for_task(name, task)
    if own_code.is_own(task):  # Its code is not run for a page of help, so its parent class is unknown.
        summary = "A task of your own. A subclass of a built-in task also has that task's options."
        own_keys = []
        built_in_keys = dict(fields_of(AllOptions)).keys() - dict(fields_of(TrainOptions)).keys()
        flags = [flag for flag in flags if flag.key not in built_in_keys]
    else:
        spec = find_task(task)
        summary = spec.summary
        own_keys = particular_options(spec)
    parts = [f"Usage: lmkiln {name} {task} DATA... [options]", summary, _common_section(flags)]
    if own_keys:
        parts.append(_section(f"Options of {task}", [flag for flag in flags if flag.key in own_keys]))
    rest = [flag for flag in flags if flag.key not in (*_COMMON, *own_keys)]
    return "\n\n".join([*parts, *_sections_by_group(rest, "Other options")])


def _common_section(flags: Sequence[Flag]) -> str:
    by_key = {flag.key: flag for flag in flags}
    return _section("Common options", [by_key[key] for key in _COMMON])


def _sections_by_group(flags: Sequence[Flag], ungrouped_title: str) -> list[str]:
    groups: dict[str, list[Flag]] = {ungrouped_title: []}
    for flag in flags:
        title = flag.key.rpartition(".")[0].capitalize() or ungrouped_title
        groups.setdefault(title, []).append(flag)
    return [_section(title, members) for title, members in groups.items()]


def _section(title: str, flags: Sequence[Flag]) -> str:
    placeholders = {"switch": "", "value": " X", "repeated": " X", "values": " X..."}
    rows = [_row(flag.name + placeholders[flag.kind], _explanation(flag)) for flag in flags]
    return "\n".join([f"{title}:", *rows])


def _explanation(flag: Flag) -> str:
    text = flag.description
    if flag.kind == "switch":
        if flag.opposite and flag.default is not False:
            text += f" The opposite: {flag.opposite}."
        return text
    if flag.choices:
        text += f" One of: {', '.join(flag.choices)}."
    if flag.default not in (None, [], {}):
        text += f" Default: {flag.default}."
    return text


def _row(name: str, text: str) -> str:
    """Returns a name with its text beside it, wrapped to the terminal's width."""
    columns = shutil.get_terminal_size((_WIDEST_PAGE, 0)).columns
    width = max(2 * _TEXT_COLUMN, min(columns, _WIDEST_PAGE))
    start = f"  {name} ".ljust(_TEXT_COLUMN)
    indent = " " * _TEXT_COLUMN
    return textwrap.fill(text, width, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False) or start
