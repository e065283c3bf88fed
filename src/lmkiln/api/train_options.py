"""Gathers the arguments of `train` and `prepare` into one set of options, and checks it before any work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location
from lmkiln.api.display import display
from lmkiln.config.checks import check_train_options
from lmkiln.config.loader import build, read_config
from lmkiln.config.options import TrainOptions
from lmkiln.hub.names import locate
from lmkiln.tasks import AllOptions, ExampleTask, Task, find_task
from lmkiln.tasks.options import check_task_options, require_task_extras
from lmkiln.util import own_code
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def train_options(
    task: str | type[Task | ExampleTask] | None,
    sources: Sequence[str],
    config: Location | None,
    options: dict[str, Any],
) -> TrainOptions:
    """Returns the checked options. The arguments win over the config file."""
    positional = {"task": task, "data.sources": list(sources) or None}
    from_file = read_config(AllOptions, config) if config else {}
    settings = build(AllOptions, from_file, options, positional)
    if not own_code.is_own(settings.task):
        find_task(settings.task)
    if needs_this_process(settings) and settings.launcher != "inline":
        if "launcher" in settings.model_fields_set:
            raise InputError(
                "No other process can find a class that is defined here. Put it in a file, or use launcher='inline'."
            )
        settings = build(AllOptions, from_file, options, positional, {"launcher": "inline"})
    trusted = settings
    if config and Path(config).name == "run.toml":
        # A run's own config may be someone else's, so naming it is not naming its code.
        trusted = build(AllOptions, options, positional)
    settings = settings.model_copy(update={"code": _code_named_in(trusted)})
    _check(settings)
    return settings


def needs_this_process(options: TrainOptions) -> bool:
    """Tells whether the task or the model is a class that no other process can import, as in a notebook."""
    return any(name.startswith(f"{own_code.IN_THIS_PROCESS}:") for name in (options.task, options.model.arch or ""))


def _code_named_in(options: TrainOptions) -> list[str]:
    """Returns the files and modules of the user's own that the options name."""
    places = [own_code.place_of(name) for name in (options.task, options.model.arch or "") if own_code.is_own(name)]
    return list(map(own_code.anchored, [*places, *options.code]))


def _check(options: TrainOptions) -> None:
    check_task_options(options)
    check_train_options(options)
    require_task_extras(options)
    if options.base:
        locate(options.base, "model")
    if options.named_tokenizer:
        locate(options.named_tokenizer, "tokenizer")
    if options.optimizer.lr and not options.optimizer.name:
        with display(live=False) as sink:
            Reporter(sink).notice("--optimizer.lr selects plain AdamW. Without it, Muon usually trains faster.")
