"""Moves a run's tensors to and from its checkpoints. Every rank calls these, and only rank 0 changes the folder."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from lmkiln.distributed.fsdp import is_sharded, local, own_rows, whole, write_gathered
from lmkiln.runs.checkpoints import Checkpoint, Checkpoints, Groups, explain_writing, refuse_other_base
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.state import TrainState
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.training.step import Stepper
from lmkiln.training.validation import Validator
from lmkiln.util.events import Reporter


class Checkpointer:
    """A checkpoint has a file for the weights, the optimizer, any best and averaged weights, and the task's own."""

    def __init__(
        self, run: RunFolder, task: PreparedTask, stepper: Stepper, validator: Validator, reporter: Reporter
    ) -> None:
        self._folder = run.checkpoints
        self._checkpoints = Checkpoints(run.checkpoints, reporter)
        self._keep = task.options.keep_checkpoints
        self._group = stepper.group
        self._device = stepper.device
        self._frozen = stepper.frozen
        self._is_sharded = stepper.objective.setup.is_sharded
        files: Groups = {
            "model": stepper.optimizer.parameters,
            "optimizer": stepper.optimizer.state,
            "best": validator.best,
            "average": validator.average,
            "task": task.batches.checkpoint_tensors(),
        }
        self._files = {name: tensors for name, tensors in files.items() if tensors}

    def restore(self) -> TrainState | None:
        """Loads the newest whole checkpoint, if there is one, and returns its state."""
        checkpoint = self._broadcast(self._checkpoints.recover() if self._group.is_leader else None)
        if not checkpoint:
            return None
        refuse_other_base(checkpoint.state, self._frozen)
        self._load(checkpoint, self._files)
        return checkpoint.state

    def roll_back(self, newest: bool) -> TrainState | None:
        """Loads the weights and the optimizer of the newest or the oldest checkpoint from before the trouble."""
        found = None
        if self._group.is_leader:
            sound = (each for each in self._checkpoints.whole(newest_first=newest) if not each.state.guard.bad_in_a_row)
            found = next(sound, None)
        checkpoint = self._broadcast(found)
        if not checkpoint:
            return None
        self._load(checkpoint, ["model", "optimizer"])
        return checkpoint.state

    def check_room(self) -> None:
        """Gives a notice if the disk is too small for the run's checkpoints and model."""
        if self._group.is_leader:
            sizes = {name: sum(4 * x.numel() for x in tensors.values()) for name, tensors in self._files.items()}
            self._checkpoints.check_room(sum(sizes.values()), sizes["model"], self._keep)

    def save(self, state: TrainState) -> None:
        """Writes a checkpoint. If this step has one already, only its state is written again."""
        gathers = self._is_sharded and self._group.broadcast(not self._checkpoints.has(state.step))
        if self._group.is_leader:
            with explain_writing(self._folder):
                self._checkpoints.save(state, self._write_tensors, self._keep)
        elif gathers:  # The other ranks hand over their rows, in the order in which rank 0 writes them.
            for tensors in self._files.values():
                for tensor in tensors.values():
                    whole(tensor)

    def _write_tensors(self, folder: Path) -> None:
        for file_name, tensors in self._files.items():
            path = folder / f"{file_name}.safetensors"
            if self._is_sharded:
                write_gathered(tensors, path)
            else:
                save_file({name: whole(tensor) for name, tensor in tensors.items()}, path)

    def _broadcast(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """Returns on every rank the checkpoint that rank 0 found."""
        found = self._group.broadcast((checkpoint.path.name, checkpoint.state.model_dump()) if checkpoint else None)
        if not found:
            return None
        name, state = found
        return Checkpoint(self._folder / name, TrainState(**state))

    def _load(self, checkpoint: Checkpoint, file_names: Iterable[str]) -> None:
        """Reads one tensor at a time, and only this rank's rows, so that resuming needs no extra memory."""
        for file_name in file_names:
            with safe_open(checkpoint.path / f"{file_name}.safetensors", framework="pt") as file:
                for name, tensor in self._files[file_name].items():
                    if not is_sharded(tensor):
                        tensor.detach().copy_(file.get_tensor(name))
                    elif local(tensor).numel():
                        local(tensor).copy_(file.get_slice(name)[own_rows(len(tensor), self._group)])
        self._device.end_graph()
