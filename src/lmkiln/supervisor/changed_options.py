"""Refuses the options with which an existing run can't go on."""

from lmkiln.config.loader import flag, flatten
from lmkiln.config.options import TrainOptions
from lmkiln.config.units import parse_duration
from lmkiln.runs.checkpoints import Checkpoints
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.locations import DATA_OPTIONS, MODEL_OPTIONS, is_moved
from lmkiln.tasks import AllOptions
from lmkiln.util import own_code
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.quoting import quoted

# These change the weights only by rounding, so a repeated command may change them. Data is compared by content.
_FREE_OPTIONS = (
    "out",
    "dry_run",
    "stall_timeout",
    "device",
    "precision",
    "compile",
    "processes",
    "parallel",
    "launcher",
    "slurm",
    "track",
    "code",
    "checkpoint_every",
    "keep_checkpoints",
    *DATA_OPTIONS,
)


def refuse_changes(earlier: TrainOptions, options: TrainOptions, run: RunFolder) -> None:
    """Raises an error that lists the differences, if a repeated `train` command asks for another run."""
    before = flatten(AllOptions, earlier.model_dump())
    now = flatten(AllOptions, options.model_dump())
    if parse_duration(earlier.budget) == parse_duration(options.budget):
        now["budget"] = before["budget"]
    now |= {key: before[key] for key in MODEL_OPTIONS if is_moved(before.get(key), now.get(key))}
    for values in (before, now):  # Code may move, like data.
        values |= {key: own_code.short(values[key]) for key in ("task", "model.arch") if key in values}
    changed = [key for key in before | now if not _is_free(key) and before.get(key) != now.get(key)]
    if not changed:
        return
    resume = f"lmkiln resume {quoted(run.path)}"
    if "budget" in changed:
        resume += f" --budget {options.budget}"
    lines = [f"{run.path} holds a run with other settings:"]
    lines += [f"  {flag(key)}: {before.get(key, 'not given')} then, {now.get(key, 'not given')} now" for key in changed]
    lines.append(f"For a new run, give another --out. To go on with that one: {resume}")
    raise InputError("\n".join(lines))


def _is_free(key: str) -> bool:
    return key in _FREE_OPTIONS or key.partition(".")[0] in _FREE_OPTIONS


def refuse_spent_budget(run: RunFolder, budget: str) -> None:
    """Raises an error if the run can't be extended to this new total."""
    total = parse_duration(budget)
    checkpoint = next(Checkpoints(run.checkpoints, Reporter()).whole(), None)
    if checkpoint is None:
        if run.summary.exists():
            raise InputError(f"{run.path} has no checkpoint left to extend. Start a new run with --base {run.path}.")
        return
    if total == parse_duration(checkpoint.state.leg.budget):
        return  # This takes back an extension that was killed before it saved a step.
    used = checkpoint.state.used(total.unit)
    if used >= total.amount:
        raise InputError(
            f"--budget {budget} is the new total, and this run has already used {used:,.6g} {total.unit}. Give more."
        )
