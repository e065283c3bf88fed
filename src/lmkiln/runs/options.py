"""Takes a folder for a run and records its options, so that a command that is refused leaves no trace."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lmkiln.config.options import TrainOptions
from lmkiln.runs.folder import UNRECORDED_OPTIONS, RunFolder
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import move_back, remove, set_aside, staged


def check_folder(run: RunFolder) -> None:
    """Refuses a folder of the user's. One with their run.toml is taken, if no other file is in the run's way."""
    if run.is_lmkilns():
        return
    if run.started:
        others = run.names_in_use()
        problem = "holds files that a run would replace"
    else:
        others = [path.name for path in run.path.glob("[!.]*")]
        problem = "holds other files"
    if others:
        raise InputError(
            f"{run.path} is not a run folder, and {problem} ({', '.join(others[:3])}). Give another --out."
        )


@contextmanager
def recording_options(
    run: RunFolder, options: TrainOptions, reporter: Reporter, given: Sequence[Path] = ()
) -> Iterator[None]:
    """Writes the options to run.toml. If the block is refused before it takes a step, the folder is put back.

    The `given` files hold data from memory. The run keeps a copy, so that it can go on without the caller's process.
    """
    is_ours = run.is_lmkilns()
    had_plan = run.plan() is not None
    logged = _bytes_logged(run)
    earlier = {path: path.read_bytes() if path.exists() else None for path in (run.config, run.marker)}
    copies = {run.path / file.name: file for file in given}
    earlier = {path: None for path in copies if not path.exists()} | earlier
    kept = None  # Where the user's own run.toml has been copied to.
    if not (is_ours and had_plan and _is_recorded(run, options)):
        if run.started and not (is_ours and run.has_unedited_config()):
            kept = set_aside(run.config, copy=True)
            reporter.notice(f"The run needs a run.toml of its own, so yours is kept as {kept}.")
        if not run.marker.exists():
            run.mark()
        run.write_options(options)
    run.mark()
    for path, file in copies.items():
        with staged(path) as staging:
            shutil.copyfile(file, staging)
    try:
        yield
    except InputError:
        has_plan = run.plan() is not None
        if has_plan == had_plan and _bytes_logged(run) == logged:
            if not (has_plan or run.checkpoints.exists() or run.model.exists()):
                run.clear()
            _put_back(run, earlier, kept)
            if kept:
                reporter.say("Your own run.toml is back in its place.")
        raise


def _is_recorded(run: RunFolder, options: TrainOptions) -> bool:
    """Tells whether run.toml holds these options already."""
    return run.options().model_dump(exclude=UNRECORDED_OPTIONS) == options.model_dump(exclude=UNRECORDED_OPTIONS)


def _bytes_logged(run: RunFolder) -> int:
    return run.metrics.stat().st_size if run.metrics.exists() else 0


def _put_back(run: RunFolder, earlier: dict[Path, bytes | None], kept: Path | None) -> None:
    """Gives each file its earlier content, and deletes those that had none."""
    if kept:
        move_back(kept, run.config)
    for path, content in earlier.items():
        if content is None:
            remove(path)
        elif path.read_bytes() != content:
            with staged(path) as staging:
                staging.write_bytes(content)
