"""Writes the run's model folder. Every rank calls these, and only rank 0 changes the folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.config.plan import Plan
from lmkiln.devices.device import DTYPES
from lmkiln.distributed.fsdp import whole
from lmkiln.hub.names import ADAPTER_FOLDER
from lmkiln.models.adapter_files import Adapter
from lmkiln.models.builder import Model
from lmkiln.models.lora import has_adapters
from lmkiln.models.model_files import write_merged_model, write_model, write_settings
from lmkiln.runs.checkpoints import explain_writing
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.model_card import model_card
from lmkiln.runs.state import TrainState
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.evaluator import Evaluator
from lmkiln.util import machine
from lmkiln.util.events import Reporter
from lmkiln.util.files import finish_publishing, published, remove, remove_leftovers, set_aside


class ModelSaver:
    """Saves the model as a stock Hugging Face folder, with its tokenizer, its card and any adapter."""

    def __init__(
        self, run: RunFolder, task: PreparedTask, plan: Plan, evaluator: Evaluator, reporter: Reporter
    ) -> None:
        self._run = run
        self._task = task
        self._plan = plan
        self._evaluator = evaluator
        self._group = evaluator.group
        self._reporter = reporter

    def clean_up(self, is_resumed: bool) -> None:
        """Finishes what a killed run was writing, and sets aside a model that has no checkpoint to go on from."""
        if not self._group.is_leader:
            return
        remove_leftovers(self._run.path)
        remove_leftovers(self._run.milestones)
        finish_publishing(self._run.model)
        if not is_resumed and any(self._run.model.rglob("*.safetensors")):
            aside = set_aside(self._run.model)
            self._reporter.notice(f"With no checkpoint, training starts again. The old model is kept in {aside}.")

    def exists(self) -> bool:
        return self._group.broadcast(self._run.model.exists())

    def remove(self) -> None:
        if self._group.is_leader:
            remove(self._run.model)

    def save(self, state: TrainState, metrics: Metrics) -> None:
        """Saves the present weights as the run's model."""
        self._save(self._run.model, self._card(state, metrics))

    def save_milestone(self, state: TrainState) -> None:
        """Saves the present weights in a folder of their own, which stays."""
        if self._group.is_leader:
            with explain_writing(self._run.milestones):
                self._run.milestones.mkdir(exist_ok=True)
        self._save(self._run.milestones / f"step-{state.step:08}", self._card(state, {}))

    def _save(self, folder: Path, card: bytes) -> None:
        self._reporter.phase("saving", opaque=True, unsaved=True)
        with explain_writing(folder):
            if has_adapters(self._evaluator.model):
                trained = self._whole_weights(only_trained=True)
                if self._group.is_leader:
                    self._publish(folder, card, partial(self._write_adapted, trained))
            elif self._plan.setup.is_sharded:
                weights = self._whole_weights()
                if self._group.is_leader:
                    self._publish(folder, card, partial(self._write, self._evaluator.model, weights))
            elif self._group.is_leader:
                with self._evaluator.plain_model() as model:
                    self._publish(folder, card, partial(self._write, model, None))

    def update_card(self, state: TrainState, metrics: Metrics) -> None:
        """Writes the card again, for weights that are saved already."""
        card = self._card(state, metrics)
        if self._group.is_leader:
            folder = self._run.model
            with explain_writing(folder), published(folder, self._reporter.notice, is_update=True) as staging:
                (staging / "README.md").write_bytes(card)

    def _card(self, state: TrainState, metrics: Metrics) -> bytes:
        return model_card(self._task, self._plan, state, metrics, self._evaluator.device.describe()).encode()

    def _publish(self, folder: Path, card: bytes, write: Callable[[Path], None]) -> None:
        # In a folder of format version 1, the card shows that the weights are lmkiln's.
        old_card = folder / "README.md"
        has_our_card = old_card.is_file() and b"trained with lmkiln" in old_card.read_bytes()
        old_weights = [path.name for path in folder.glob("model*.safetensors*")] if has_our_card else []
        with published(folder, self._reporter.notice, old_weights) as staging:
            write(staging)
            (staging / "README.md").write_bytes(card)

    def _write(self, model: Model, weights: dict[str, Any] | None, folder: Path) -> None:
        write_model(model, self._task.data.tokenizer, folder, self._task.recipe.add_files, weights)

    def _write_adapted(self, trained: dict[str, Any], folder: Path) -> None:
        """Writes the adapter, and unless that is left out, the base with the adapter merged in."""
        task = self._task
        plan = self._plan
        model = self._evaluator.model
        adapter = Adapter.of(model, trained)
        inner = folder / ADAPTER_FOLDER
        inner.mkdir()
        write_settings(model, task.data.tokenizer, inner, task.recipe.add_files)
        base = task.recipe.frozen_base(plan.model)
        name = base.peft_name(str(task.asked.base))
        adapter.write(inner, name, base.kind.auto_class, task.options.lora.dropout, base.backbone_name())
        if task.options.lora.merge:
            machine.return_freed_memory()
            # Rounded or divided weights are no use here, so the base's files are read again.
            is_whole = plan.setup.frozen != "nf4" and not plan.setup.is_sharded
            frozen = model if is_whole else base.load(plan.model.base_precision or "fp32")[0]
            dtype = DTYPES[plan.model.base_precision or "fp32"]
            write_merged_model(model, task.data.tokenizer, folder, task.recipe.add_files, adapter, frozen, dtype)

    def _whole_weights(self, only_trained: bool = False) -> dict[str, Any]:
        """Returns the whole of each weight on the CPU, which only rank 0 keeps. Tied weights stay one tensor."""
        model = self._evaluator.model
        resting = set(getattr(model, "frozen_by_plan", ()))  # --freeze may have caught what an earlier run trained.
        parameters = model.named_parameters(remove_duplicate=False)
        trained = {name for name, x in parameters if x.requires_grad or ".lora_" in name or x in resting}
        weights = {}
        gathered = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if only_trained and name not in trained:
                continue
            if id(tensor) not in gathered:
                full = whole(tensor)
                gathered[id(tensor)] = full if self._group.is_leader else None
            weights[name] = gathered[id(tensor)]
        return weights
