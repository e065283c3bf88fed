"""Saves and finds checkpoints. Each is staged, checksummed and renamed, and verified before an old one is deleted."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from lmkiln.config.units import format_bytes
from lmkiln.runs.state import TrainState
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import (
    checksum,
    name_for,
    read_json,
    remove,
    remove_leftovers,
    set_aside,
    staged_folder,
    write_json,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

Groups = Mapping[str, Mapping[str, "Tensor"]]  # A file's name, then its tensors by name.


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState


@dataclass(frozen=True)
class Checkpoints:
    """A run's checkpoints: one folder for each step that was saved."""

    folder: Path
    reporter: Reporter

    def paths(self) -> list[Path]:
        """Returns the checkpoints' folders, newest first, without verifying them."""
        if not os.path.lexists(self.folder):
            return []
        try:
            found = [path for path in self.folder.iterdir() if re.fullmatch(r"step-[0-9]+", path.name)]
        except OSError as error:  # Such as a link to a disk that isn't mounted.
            raise _unreadable(self.folder, error) from None
        return sorted(found, key=step_of, reverse=True)

    def has(self, step: int) -> bool:
        return (self.folder / f"step-{step:08}" / "state.json").exists()

    def save(self, state: TrainState, write_tensors: Callable[[Path], None], keep: int) -> None:
        """Saves a checkpoint, whose tensors `write_tensors` puts in the folder it is given, and keeps the newest."""
        target = self.folder / f"step-{state.step:08}"
        self.folder.mkdir(exist_ok=True)
        if self.has(state.step):  # No step since, so the tensors are the same.
            _write_state(target, state, read_json(target / "state.json")["checksums"])
            return
        if target.exists():
            set_aside(target, f"damaged-{target.name}")
        with staged_folder(target) as staging:
            write_tensors(staging)
            _write_state(staging, state, {path.name: checksum(path) for path in staging.iterdir()})
        problem = _verified(target)
        if isinstance(problem, str):
            raise LmkilnError(f"The checkpoint {target} did not verify once written: {problem}. Check the disk.")
        for path in self.paths()[keep:]:
            remove(path)

    def whole(self, newest_first: bool = True) -> Iterator[Checkpoint]:
        """Yields the checkpoints that verify, and changes nothing."""
        paths = self.paths()
        for path in paths if newest_first else reversed(paths):
            found = _verified(path)
            if isinstance(found, Checkpoint):
                yield found

    def recover(self) -> Checkpoint | None:
        """Returns the newest that verifies. Newer, damaged ones are set aside, where they can still be looked at."""
        remove_leftovers(self.folder)
        for path in self.paths():
            found = _verified(path)
            if isinstance(found, Checkpoint):
                return found
            set_aside(path, f"damaged-{path.name}")
            fallback = "the one before it" if self.paths() else "the start, as there is no earlier one"
            self.reporter.notice(f"The checkpoint {path.name} is damaged ({found}). Falling back to {fallback}.")
        return None

    def check_room(self, checkpoint_bytes: int, model_bytes: int, keep: int) -> None:
        """Gives a notice if the volume that the run is on will be too small for it."""
        free = shutil.disk_usage(self.folder.parent).free
        # A new checkpoint or model is written before the old one is deleted.
        checkpoints_to_come = keep + 1 - min(keep, len(self.paths()))
        needed = checkpoints_to_come * checkpoint_bytes + 2 * model_bytes
        if free < needed:
            self.reporter.notice(
                f"The disk of {self.folder.parent} has {format_bytes(free)} free, and this run will need "
                f"{format_bytes(needed)}. Free some space, or lower --keep-checkpoints."
            )


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def frozen_hash(model: "Module") -> str | None:
    """Returns a hash of the weights that aren't trained, or None if all are."""
    from lmkiln.models.frozen import samples_of

    samples = [samples_of(parameter) for parameter in model.parameters() if not parameter.requires_grad]
    return name_for(samples) if samples else None


def refuse_other_base(state: TrainState, frozen: str | None) -> None:
    """Raises an error unless the frozen weights are those that the checkpoint was trained with."""
    if state.frozen != frozen:
        raise InputError(
            "The weights of --base or --teacher have changed since this run started, and its checkpoints hold only "
            "what it trains.\nPut that model back to resume, or give another --out for a new run."
        )


def _write_state(folder: Path, state: TrainState, checksums: dict[str, str]) -> None:
    record = {"state": state.model_dump(mode="json"), "checksums": checksums}
    write_json(folder / "state.json", record | {"checksum": name_for(record)})


def _verified(path: Path) -> Checkpoint | str:
    """Returns the checkpoint, or says what is damaged in it. One that only can't be read for now is an error."""
    try:
        record = read_json(path / "state.json")
        if record.pop("checksum") != name_for(record):
            return "state.json fails its checksum"
        for name, expected in record["checksums"].items():
            if checksum(path / name) != expected:
                return f"{name} fails its checksum"
        return Checkpoint(path, TrainState(**record["state"]))
    except (FileNotFoundError, NotADirectoryError) as error:
        if not path.exists() and path.is_symlink():
            raise _unreadable(path, error) from None
        return f"{Path(error.filename or path).name}: {error.strerror}"
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        return "state.json can't be read"


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Can't read {error.filename or path}: {error.strerror}.\n"
        "The run has not been changed. Resume it once its checkpoints can be read."
    )


@contextmanager
def explain_writing(folder: Path) -> Iterator[None]:
    """Turns a failure to save into an error that says what is safe, and how to go on."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise
        raise LmkilnError(
            f"Can't write to {folder}: {getattr(error, 'strerror', None) or error}. The disk may be full.\n"
            "Earlier checkpoints are whole. Free some space, then resume the run."
        ) from error
