"""Holds a run to the commits that its Hub names meant when it started."""

from contextlib import suppress
from dataclasses import asdict

from lmkiln.config.options import TrainOptions
from lmkiln.config.values import TRAINED_TOKENIZERS
from lmkiln.hub.names import locate
from lmkiln.hub.snapshots import Snapshot, downloaded_earlier, is_on_hub, pin
from lmkiln.runs.folder import RunFolder
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json, reading, write_json


def pinned(run: RunFolder, options: TrainOptions, reporter: Reporter, read_only: bool) -> dict[str, Snapshot]:
    """Returns a snapshot for each of the options "base", "teacher" and "tokenizer" that names something on the Hub.

    Unless `read_only`, it records them in the run, so that resuming uses the same commits.
    """
    has_begun = read_only or run.plan() is not None
    if has_begun and run.hub_commits.exists():
        return _recorded(run)
    snapshots = {}
    if options.base and is_on_hub(locate(options.base, "model")):
        snapshots["base"] = _pin(options.base, "model", has_begun, reporter)
    if options.teacher and is_on_hub(locate(options.teacher, "model")):
        snapshots["teacher"] = _pin(options.teacher, "model", has_begun, reporter)
    # A run that has begun has its own copy of the tokenizer, and only a base model is compared with the original.
    name = options.tokenizer if options.base or not has_begun else None
    if name and name not in ("bytes", *TRAINED_TOKENIZERS) and is_on_hub(locate(name, "tokenizer")):
        with suppress(InputError):  # The cache may still have it by name. If not, loading it gives the error.
            snapshots["tokenizer"] = _pin(name, "tokenizer", has_begun, reporter)
    if snapshots and not read_only:
        write_json(run.hub_commits, {option: asdict(snapshot) for option, snapshot in snapshots.items()})
    return snapshots


def _recorded(run: RunFolder) -> dict[str, Snapshot]:
    with reading(run.hub_commits, "Restore it, or delete it to go on with the copy that was downloaded last."):
        return {option: Snapshot(**fields) for option, fields in read_json(run.hub_commits).items()}


def _pin(name: str, what: str, has_begun: bool, reporter: Reporter) -> Snapshot:
    # A run from before commits were recorded goes on with the copy that it last loaded.
    earlier = downloaded_earlier(name) if has_begun else None
    return pin(earlier.name if earlier else name, what, reporter)
