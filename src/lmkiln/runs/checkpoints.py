"""Checkpoints: staged, checksummed and renamed. An old one is deleted only after a new one has verified."""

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
    folder: Path
    reporter: Reporter

    def paths(self) -> list[Path]:
        """Newest first."""
        if not os.path.lexists(self.folder):
            return []
        try:
            found = [path for path in self.folder.iterdir() if re.fullmatch(r"step-[0-9]+", path.name)]
        except OSError as error:  # Such as a link to a disk that isn't mounted.
            raise _unreadable(self.folder, error) from None
        return sorted(found, key=lambda path: int(path.name[5:]), reverse=True)

    def has(self, step: int) -> bool:
        return (self.folder / f"step-{step:08}" / "state.json").exists()

    def save(self, state: TrainState, write_tensors: Callable[[Path], None], keep: int) -> None:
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
        if isinstance(problem := _verified(target), str):
            raise LmkilnError(f"The checkpoint {target} did not verify once written: {problem}. Check the disk.")
        for path in self.paths()[keep:]:
            remove(path)

    def whole(self, newest_first: bool = True) -> Iterator[Checkpoint]:
        for path in self.paths()[:: 1 if newest_first else -1]:
            if isinstance(found := _verified(path), Checkpoint):
                yield found

    def recover(self) -> Checkpoint | None:
        """The newest that verifies. Newer, damaged ones are set aside, where they can still be looked at."""
        remove_leftovers(self.folder)
        for path in self.paths():
            if isinstance(found := _verified(path), Checkpoint):
                return found
            set_aside(path, f"damaged-{path.name}")
            fallback = "the one before it" if self.paths() else "the start, as there is no earlier one"
            self.reporter.notice(f"The checkpoint {path.name} is damaged ({found}). Falling back to {fallback}.")
        return None

    def check_room(self, checkpoint_bytes: int, model_bytes: int, keep: int) -> None:
        """Looks at the volume that the run is really on."""
        free = shutil.disk_usage(self.folder.parent).free
        needed = (keep + 1 - min(keep, len(self.paths()))) * checkpoint_bytes + 2 * model_bytes
        if free < needed:
            self.reporter.notice(
                f"The disk of {self.folder.parent} has {format_bytes(free)} free, and this run will need "
                f"{format_bytes(needed)}. Free some space, or lower --keep-checkpoints."
            )


def frozen_hash(model: "Module") -> str | None:
    samples = [x.flatten()[:: x.numel() // 64 + 1].tolist() for x in model.parameters() if not x.requires_grad]
    return name_for(samples) if samples else None


def refuse_other_base(state: TrainState, frozen: str | None) -> None:
    if state.frozen != frozen:
        raise InputError(
            "The weights of --base have changed since this run started, and its checkpoints hold only what it "
            "trains.\nPut that model back to resume, or give another --out for a new run."
        )


def _write_state(folder: Path, state: TrainState, checksums: dict[str, str]) -> None:
    record = {"state": state.model_dump(mode="json"), "checksums": checksums}
    write_json(folder / "state.json", record | {"checksum": name_for(record)})


def _verified(path: Path) -> Checkpoint | str:
    """The checkpoint, or what is damaged in it. One that only can't be read for now is an error."""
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
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise
        raise LmkilnError(
            f"Can't write to {folder}: {getattr(error, 'strerror', None) or error}. The disk may be full.\n"
            "Earlier checkpoints are whole. Free some space, then resume the run."
        ) from error
