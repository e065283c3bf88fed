"""Gives a vector for each row of a batch: the model's last states, pooled as its modules say."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from lmkiln.config.plan import Setup
from lmkiln.hub.names import explain_loading
from lmkiln.models.builder import Model, quiet_transformers
from lmkiln.models.forward.bert import fast_encoder
from lmkiln.models.forward.inputs import Inputs, arrays_of
from lmkiln.models.forward.objective import in_eval_mode
from lmkiln.models.forward.own_loss import with_tensors
from lmkiln.tasks.embed.modules import Modules, dense_weights
from lmkiln.tasks.embed.rows import Ids, batch_of_texts
from lmkiln.util.errors import InputError
from lmkiln.util.files import read_json

_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}
# Texts go through the model together while the shortest has this share of the longest's tokens. These are estimates:
# another call costs a GPU more than padding does.
_LEAST_FILL_ON_A_CPU = 0.8
_LEAST_FILL = 0.4


class TextEncoder:
    """Queries are short and passages long, so it runs the model on groups of like length."""

    def __init__(self, model: Model, modules: Modules, setup: Setup) -> None:
        self.model = model
        self._pooler = Pooler(modules)
        self._least_fill = _LEAST_FILL_ON_A_CPU if model.device.type == "cpu" else _LEAST_FILL
        self._fast = fast_encoder(model, setup)
        # Under FSDP every rank must call the model equally often. The fused kernels do no work for padding.
        if setup.is_sharded or (self._fast and setup.compiler == "kernels"):
            self._least_fill = 0.0

    def __call__(self, batch: Any) -> Tensor:
        """Returns the vectors of a batch from `batch_of_texts`, whose arrays are tensors."""
        mask = batch.extra["attention_mask"]
        lengths, order = mask.sum(1).sort(descending=True, stable=True)
        pooled = []
        for group, width in self._groups(lengths.tolist()):
            rows = order[group]
            is_real = mask[rows, :width]
            states = self._states(batch.input_ids[rows, :width], is_real)
            pooled.append(self._pooler.pooled(states, is_real, batch.extra["unpooled"][rows]))
        with torch.autocast(mask.device.type, enabled=False):
            return self._pooler.to(mask.device).finished(torch.cat(pooled)[order.argsort()])

    def vectors(self, texts: Sequence[Ids], unpooled: int | np.ndarray, pad_id: int) -> np.ndarray:
        """Returns the vectors of a few texts, with no dropout and no gradients."""
        batch = batch_of_texts(texts, unpooled, pad_id)
        with in_eval_mode(self.model), quiet_transformers():
            return self(with_tensors(Inputs.of(batch, arrays_of(batch), self.model.device))).cpu().numpy()

    def _states(self, ids: Tensor, is_real: Tensor) -> Tensor:
        """Returns the last layer's states in fp32, as [rows, length, width]."""
        if not self._fast:
            states: Tensor = self.model(input_ids=ids, attention_mask=is_real).last_hidden_state
            return states.float()
        with torch.autocast("cpu", enabled=False):  # It chooses its own precisions.
            packing = self._fast.pack(ids, is_real)
            return self._fast.unpack(self._fast.run(self._fast.embed(packing), packing), packing)

    def _groups(self, falling_lengths: list[int]) -> Iterator[tuple[slice, int]]:
        """Yields each run of rows that go through the model together, with its longest's length."""
        start = 0
        for row, length in enumerate(falling_lengths):
            if length < self._least_fill * falling_lengths[start]:
                yield slice(start, row), falling_lengths[start]
                start = row
        yield slice(start, None), falling_lengths[start]


class Pooler(nn.Module):
    """Turns a text's states into its vector."""

    def __init__(self, modules: Modules) -> None:
        super().__init__()
        self._settings = modules
        self.dense = nn.Sequential(*map(_dense_layer, modules.dense)).requires_grad_(False)

    def pooled(self, states: Tensor, is_real: Tensor, unpooled: Tensor) -> Tensor:
        positions = torch.arange(states.shape[1], device=states.device)
        is_pooled = is_real.bool() & (positions >= unpooled[:, None])
        return torch.cat([_pool(mode, states, is_pooled, positions) for mode in self._settings.pooling], 1)

    def finished(self, pooled: Tensor) -> Tensor:
        vectors: Tensor = self.dense(pooled)
        if self._settings.normalises:
            vectors = F.normalize(vectors, dim=1)
        return vectors[:, : self._settings.dimensions]


def _pool(mode: str, states: Tensor, is_pooled: Tensor, positions: Tensor) -> Tensor:
    """Returns [rows, width] from states of [rows, length, width]."""
    if mode in ("cls", "lasttoken"):
        columns = (is_pooled * (positions + 1 if mode == "lasttoken" else 1)).argmax(1)
        return states[torch.arange(states.shape[0], device=states.device), columns]
    if mode == "max":
        return states.masked_fill(~is_pooled[..., None], -torch.inf).amax(1)
    weights = (is_pooled * (positions + 1 if mode == "weightedmean" else 1)).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return (states * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _dense_layer(folder: Path) -> nn.Module:
    """Loads a linear layer and its activation. Training leaves it as it is."""
    with explain_loading(str(folder), "model"):
        config = read_json(folder / "config.json")
        activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
        if not activation or config.get("use_residual"):
            raise InputError(f"{folder} is a kind of dense layer that is unsupported. Choose another model.")
        file = dense_weights(folder)
        weights = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        linear = nn.Linear(config["in_features"], config["out_features"], "linear.bias" in weights)
        linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return nn.Sequential(linear, activation())
