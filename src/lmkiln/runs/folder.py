"""Names the files of a run's folder, and reads and writes its options and its plan."""

import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.config.loader import build, config_text, read_config
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import FORMAT_VERSION, Plan
from lmkiln.config.units import parse_duration
from lmkiln.data.preparing.identity import DataIdentity
from lmkiln.tasks import AllOptions
from lmkiln.util.errors import InputError, did_you_mean
from lmkiln.util.files import read_json, reading, remove, write_json, write_text
from lmkiln.util.files.provenance import RUN_MARKER, RUN_NAMES, is_run

UNRECORDED_OPTIONS = {"out", "dry_run", "code"}  # These belong to one command, and not to its run.
_RESTORE_IT = "Restore it, or give another --out."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, name: str | Path) -> "RunFolder":
        """Returns the run that the user named, or raises an error if there is none that this version can read."""
        run = cls(Path(name).expanduser())
        if not run.started:
            hint = did_you_mean(str(name), (str(file.parent) for file in run.path.parent.glob("*/run.toml")))
            raise InputError(f"{name} is not a run folder: it has no run.toml.{hint}")
        run.plan()  # A newer format is refused before its options can be misread.
        return run

    @property
    def started(self) -> bool:
        """Tells whether the folder has a run.toml, which may be a run's or the user's own."""
        return self.config.is_file()

    @property
    def config(self) -> Path:
        return self.path / "run.toml"

    @property
    def _plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def marker(self) -> Path:
        return self.path / RUN_MARKER

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def milestones(self) -> Path:
        return self.path / "milestones"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def data_identity(self) -> Path:
        """Returns the file that records which data the run trains on."""
        return self.path / "data.json"

    @property
    def hub_commits(self) -> Path:
        """Returns the file that records the commits of the run's Hub models."""
        return self.path / "hub.json"

    @property
    def log(self) -> Path:
        return self.path / "worker.log"

    def log_of(self, rank: int) -> Path:
        """Returns the file that holds the standard error of this rank's worker."""
        return self.path / f"worker-{rank}.log" if rank else self.log

    @property
    def history(self) -> Path:
        """Returns the log of samples, memory, resumptions and changes of the budget."""
        return self.path / "history.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def notices(self) -> Path:
        return self.path / "notices.jsonl"

    def is_lmkilns(self) -> bool:
        """Tells a run's folder from a folder of the user's, which may hold a hand-written run.toml."""
        # Format version 1 left no marker, so a start that ended before its plan is known by what it wrote.
        return is_run(self.path) or (self.has_unedited_config() and (self.log.exists() or self._has_identity()))

    def _has_identity(self) -> bool:
        with suppress(OSError, InputError):
            return bool(self.identity())
        return False

    def has_unedited_config(self) -> bool:
        """Tells whether run.toml is exactly as lmkiln would write it, with no comment or layout of the user's."""
        with suppress(OSError, ValueError):
            text = self.config.read_bytes().decode()
            return text == config_text(tomllib.loads(text))
        return False

    def names_in_use(self) -> list[str]:
        """Lists the files here, other than run.toml, that have the name of one that a run writes."""
        return sorted(
            path.name for path in self.path.iterdir() if RUN_NAMES.fullmatch(path.name) and path != self.config
        )

    def mark(self) -> None:
        """Marks the folder as a run's, and notes where it is, so that its data can be found if both are moved."""
        write_json(self.marker, {"path": os.path.normpath(self.path.absolute())})

    def marked_path(self) -> Path | None:
        """Returns where this folder was when its options were written."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return Path(read_json(self.marker)["path"])
        return None

    def clear(self) -> None:
        """Removes what a start wrote before it had a plan, except run.toml."""
        if self.checkpoints.exists() or self.model.exists():
            raise InputError(f"{self.path} holds a run whose plan.json is missing. {_RESTORE_IT}")
        for name in self.names_in_use():
            remove(self.path / name)

    def options(self) -> TrainOptions:
        return build(AllOptions, read_config(AllOptions, self.config))

    def write_options(self, options: TrainOptions) -> None:
        """Writes run.toml, with the budget and the options that the user gave."""
        asked = options.model_dump(exclude_unset=True, exclude=UNRECORDED_OPTIONS)
        asked["budget"] = options.budget
        fields = asked.get("model", {}).get("set")
        if fields and "null" in json.dumps(fields):  # TOML has no null, so these go as they do on the command line.
            asked["model"]["set"] = [f"{key}={json.dumps(value)}" for key, value in fields.items()]
        write_text(self.config, config_text(asked))

    def plan(self) -> Plan | None:
        """Returns the plan, or None if the run has not come as far as making one."""
        if not self._plan_file.exists():
            return None
        with reading(self._plan_file, _RESTORE_IT):
            stored = read_json(self._plan_file)
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has run format version {stored['format_version']}, from a newer lmkiln. "
                    f"This one reads up to version {FORMAT_VERSION}: upgrade lmkiln."
                )
            return Plan(**stored)

    def identity(self) -> DataIdentity:
        """Returns the record of the data that the run trains on."""
        with reading(self.data_identity, _RESTORE_IT):
            return DataIdentity(**read_json(self.data_identity))

    def is_finished(self) -> bool:
        """Tells whether the run has spent its budget as it now stands. Extending a run makes it unfinished."""
        if not (self.summary.exists() and self.model.exists()):
            return False
        with reading(self.summary, "Delete it, and resume the run to make it again."):
            budget = parse_duration(read_json(self.summary)["budget"])
        return budget == parse_duration(self.options().budget)

    def write_plan(self, plan: Plan) -> None:
        # An older run that goes on may gain what only this version can read.
        write_json(self._plan_file, plan.model_dump() | {"format_version": FORMAT_VERSION})

    def steps(self) -> Iterator[dict[str, Any]]:
        """Yields each whole row of metrics.jsonl."""
        if self.metrics.exists():
            with self.metrics.open("rb") as file, reading(self.metrics):
                yield from (json.loads(line) for line in file if line.endswith(b"\n"))
