"""All that a training run writes and reads back. Every rank calls these, and only rank 0 touches the folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from lmkiln.config.plan import Plan
from lmkiln.distributed.fsdp import is_sharded, local, own_rows, whole, write_gathered
from lmkiln.models.builder import Model
from lmkiln.models.model_files import write_model
from lmkiln.runs.checkpoints import Checkpoint, Checkpoints, Groups, explain_writing, refuse_other_base
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.metrics_log import MetricsLog
from lmkiln.runs.model_card import model_card
from lmkiln.runs.state import TrainState
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.step import Stepper
from lmkiln.training.validation import Validator
from lmkiln.util.events import Reporter
from lmkiln.util.files import finish_publishing, published, remove_leftovers, set_aside


class RunWriter:
    def __init__(
        self, run: RunFolder, task: PreparedTask, plan: Plan, stepper: Stepper, validator: Validator, reporter: Reporter
    ) -> None:
        self._run, self._task, self._plan, self._stepper, self._reporter = run, task, plan, stepper, reporter
        self._group, self._checkpoints = stepper.group, Checkpoints(run.checkpoints, reporter)
        groups: Groups = {
            "model": stepper.optimizer.parameters,
            "optimizer": stepper.optimizer.state,
            "best": validator.best,
            "average": validator.average,
        }
        self._tensors = {name: group for name, group in groups.items() if group}
        self._log: MetricsLog | None = None

    def restore(self) -> TrainState | None:
        """Loads the newest whole checkpoint, if there is one."""
        leads = self._group.is_leader
        checkpoint = self._shared(self._checkpoints.recover() if leads else None)
        if checkpoint:
            refuse_other_base(checkpoint.state, self._stepper.frozen)
            self._load(checkpoint, list(self._tensors))
        if leads:
            remove_leftovers(self._run.path)
            finish_publishing(self._run.model)
            if not checkpoint and any(self._run.model.glob("*.safetensors")):
                aside = set_aside(self._run.model)
                self._reporter.notice(f"With no checkpoint, training starts again. The old model is kept in {aside}.")
            self._log = MetricsLog(self._run.metrics, checkpoint.state.metrics_bytes if checkpoint else 0)
            sizes = {name: sum(4 * x.numel() for x in group.values()) for name, group in self._tensors.items()}
            self._checkpoints.check_room(sum(sizes.values()), sizes["model"], self._task.options.keep_checkpoints)
        return checkpoint.state if checkpoint else None

    def roll_back(self, newest: bool) -> TrainState | None:
        """Loads the weights and the optimizer of a checkpoint from before the trouble."""
        found = self._checkpoints.whole(newest_first=newest) if self._group.is_leader else ()
        checkpoint = self._shared(next((each for each in found if not each.state.guard.bad_in_a_row), None))
        if checkpoint:
            self._load(checkpoint, ["model", "optimizer"])
        return checkpoint.state if checkpoint else None

    def _shared(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        told = self._group.broadcast((checkpoint.path.name, checkpoint.state.model_dump()) if checkpoint else None)
        return Checkpoint(self._run.checkpoints / told[0], TrainState(**told[1])) if told else None

    def _load(self, checkpoint: Checkpoint, names: list[str]) -> None:
        """One tensor at a time, and only this rank's rows, so that resuming needs no more memory than starting did."""
        for group in names:
            with safe_open(checkpoint.path / f"{group}.safetensors", framework="pt") as file:
                for name, tensor in self._tensors[group].items():
                    if not is_sharded(tensor):
                        tensor.detach().copy_(file.get_tensor(name))
                    elif local(tensor).numel():
                        local(tensor).copy_(file.get_slice(name)[own_rows(len(tensor), self._group)])
        self._stepper.device.end_graph()

    def record(self, row: dict[str, Any]) -> None:
        if self._log:
            with explain_writing(self._run.path):
                self._log.write(row)

    def note(self, state: TrainState, **facts: Any) -> None:
        """For the report. These depend on timing, so they stay out of the metrics."""
        if self._group.is_leader:
            with suppress(OSError), self._run.history.open("ab") as file:
                file.write(
                    json.dumps({"step": state.step, "seconds": round(state.seconds, 3), **facts}).encode() + b"\n"
                )

    def checkpoint(self, state: TrainState) -> None:
        is_sharded_run = self._plan.setup.is_sharded
        needs_tensors = is_sharded_run and self._group.broadcast(not self._checkpoints.has(state.step))
        if self._log:
            with explain_writing(self._run.checkpoints):
                state.metrics_bytes = self._log.sync()
                self._checkpoints.save(state, self._write_tensors, self._task.options.keep_checkpoints)
        elif needs_tensors:
            for tensor in (x for group in self._tensors.values() for x in group.values()):
                whole(tensor)

    def _write_tensors(self, folder: Path) -> None:
        for group, tensors in self._tensors.items():
            if self._plan.setup.is_sharded:
                write_gathered(tensors, folder / f"{group}.safetensors")
            else:
                save_file({name: whole(x) for name, x in tensors.items()}, folder / f"{group}.safetensors")

    def save_model(self, state: TrainState, metrics: dict[str, float], weights: bool = True) -> None:
        stepper, folder = self._stepper, self._run.model
        card = model_card(self._task, self._plan, state, metrics, stepper.device.describe())
        if weights:
            self._reporter.phase("saving", opaque=True, unsaved=True)
        with explain_writing(folder):
            if weights and self._plan.setup.is_sharded:
                gathered = self._gathered_weights()
                if self._group.is_leader:
                    self._publish(stepper.model, card, gathered)
            elif weights and self._group.is_leader:
                with stepper.plain_model() as model:
                    self._publish(model, card)
            elif self._group.is_leader:
                with published(folder, self._reporter.notice, is_update=True) as staging:
                    (staging / "README.md").write_bytes(card.encode())

    def _publish(self, model: Model, card: str, weights: dict[str, Any] | None = None) -> None:
        folder = self._run.model
        # In a folder of format version 1, the card shows that the weights are lmkiln's.
        old_card = folder / "README.md"
        has_our_card = old_card.is_file() and b"trained with lmkiln" in old_card.read_bytes()
        old_weights = [path.name for path in folder.glob("model*.safetensors*")] if has_our_card else []
        with published(folder, self._reporter.notice, old_weights) as staging:
            write_model(model, self._task.data.tokenizer, staging, self._task.recipe.add_files, weights)
            (staging / "README.md").write_bytes(card.encode())

    def _gathered_weights(self) -> dict[str, Any]:
        """On rank 0. Tied weights stay one tensor."""
        weights, seen = {}, {}
        for name, tensor in self._stepper.model.state_dict(keep_vars=True).items():
            if id(tensor) not in seen:
                full = whole(tensor)
                seen[id(tensor)] = full if self._group.is_leader else None
            weights[name] = seen[id(tensor)]
        return weights

    def close(self) -> None:
        if self._log:
            self._log.close()
