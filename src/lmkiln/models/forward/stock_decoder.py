"""Any decoder's summed loss on packed rows, through the stock model's own forward pass."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model, backbone_of
from lmkiln.models.configs import field_of, own_class_of
from lmkiln.models.forward.distillation import Head
from lmkiln.models.forward.inputs import Inputs, arrays_of
from lmkiln.models.forward.objective import Objective, in_eval_mode
from lmkiln.models.forward.output_loss import chunk_size, head_loss, head_losses, linear_loss
from lmkiln.models.kernels import flash

Parting = Literal["positions", "mask", "rows"]  # What keeps documents apart: restarted positions, a mask too, or rows.
_PROBE = (3, 4)
_REFUSALS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError)  # Of arguments that a model can't take.
_MOST_PADDED = 1.25  # An estimate, which weighs wasted tokens against more and smaller passes.


class StockLoss(Objective):
    """Runs any decoder through its own backbone.

    Families differ in ways that no config field tells reliably, so some tiny forward passes find out how this one
    makes its logits and keeps documents apart. If it can't, as with convolutions and recurrent states, each document
    gets a row of its own.
    """

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self._takes_logits = bool(own_class_of(model.config))  # A user's forward pass can do anything.
        with in_eval_mode(model):
            alone, self._head = self._find_head()
            self._parting = self._find_parting(alone)
            self._uses_flash = self._try_flash()

    @property
    def is_repeatable(self) -> bool:
        return self._parting != "rows" and super().is_repeatable

    def loss(self, inputs: Inputs) -> Tensor:
        model = self.model
        with self._stock_pass():
            hidden, targets = self._with_targets(self._flat_hidden(inputs), inputs)
            if self._head is not None:
                return head_loss(hidden, self._head, targets, chunk_size(model.config.vocab_size, model.device))
        return linear_loss(hidden.to(self.dtype), model.get_output_embeddings().weight, targets, self.kernels)

    def target_losses(self, inputs: Inputs) -> Tensor:
        """Returns the cross-entropy at each of the places that `inputs["positions"]` lists."""
        model = self.model
        with self._stock_pass():
            hidden = self._flat_hidden(inputs).index_select(0, inputs["positions"])
            head = self._head or model.get_output_embeddings()
            return head_losses(hidden, head, inputs["targets"], chunk_size(model.config.vocab_size, model.device))

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        head = self._head or self.model.get_output_embeddings()
        with self._stock_pass():
            return self._flat_hidden(inputs).index_select(0, inputs["positions"]), self._stock_pass()(head)

    def _flat_hidden(self, inputs: Inputs) -> Tensor:
        """Returns each token's last hidden state, as [tokens, features]."""
        ids = inputs["input_ids"]
        if self._parting == "rows" and inputs.batch.starts.any():
            # FSDP needs every rank to call each layer equally often.
            groups, order = unpacked(inputs.batch.starts, in_one_group=self.setup.is_sharded)
            states = [self._hidden(ids.flatten()[torch.from_numpy(places)]).flatten(0, 1) for places in groups]
            return torch.cat(states)[torch.from_numpy(order)]
        packing = self._flash_packing(inputs) if self._uses_flash else self._packing(inputs, self._parting)
        return self._hidden(ids, **packing).flatten(0, 1)

    def _hidden(self, input_ids: Tensor, **packing: Tensor) -> Tensor:
        if self._takes_logits:
            logits: Tensor = self.model(input_ids=input_ids, use_cache=False, **packing).logits
            return logits
        hidden: Tensor = backbone_of(self.model)(input_ids=input_ids, use_cache=False, **packing)[0]
        return hidden

    def _packing(self, inputs: Inputs, parting: Parting) -> dict[str, Tensor]:
        """Returns the model's arguments that keep a row's documents apart: restarted positions, and perhaps a mask."""
        if parting == "rows" or not inputs.batch.is_packed:
            return {}
        starts = inputs["starts"]
        columns = torch.arange(starts.shape[1], device=starts.device)
        if parting == "positions":
            return {"position_ids": columns - starts}
        is_unseen = (columns > columns[:, None]) | (columns < starts[:, :, None])
        return {"position_ids": columns - starts, "attention_mask": is_unseen[:, None] * -1e9}

    def _flash_packing(self, inputs: Inputs) -> dict[str, Tensor]:
        """Returns the model's arguments that keep a row's documents apart under the flash kernel."""
        starts = inputs["starts"]
        return {
            "position_ids": torch.arange(starts.shape[1], device=starts.device) - starts,
            "cu_seq_lens_q": inputs["boundaries"],
            # Given any mask, transformers builds none. This one would spoil the result of a layer that used it.
            "attention_mask": torch.full((1, 1, 1, 1), torch.nan, device=starts.device),
        }

    def _try_flash(self) -> bool:
        """Switches to the flash kernel, which needs no mask, if that gives the same outputs. Tells whether it did."""
        model = self.model
        if self._parting != "positions" or not flash.suits(model, torch.device(self.setup.device), self.dtype):
            return False
        ids = np.arange(1, 11).reshape(2, 5)
        batch = Batch(ids, ids, np.array([[0, 0, 2, 2, 2], [0] * 5]))
        inputs = Inputs.of(batch, arrays_of(batch, with_boundaries=True), model.device)
        expected = self._hidden(inputs["input_ids"], **self._packing(inputs, "positions"))
        flash.install(model)
        with suppress(RuntimeError, TypeError, ValueError):
            found = self._hidden(inputs["input_ids"], **self._flash_packing(inputs))
            if torch.allclose(found, expected, rtol=1e-3, atol=1e-3):
                return True
        model.set_attn_implementation("sdpa")
        return False

    def _find_head(self) -> tuple[Tensor, Callable[[Tensor], Tensor] | None]:
        """Returns the probe's hidden states, and the function from such states to logits.

        That is None for a plain matrix, which has the faster loss. If the model does something unforeseen, its own
        logits are taken for the states.
        """
        model = self.model
        config = model.config
        ids = torch.tensor([_PROBE], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits
        linear = model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = linear(hidden) * scale
            return torch.tanh(logits / cap) * cap if cap else logits

        if not self._takes_logits:
            with suppress(*_REFUSALS):
                hidden = self._hidden(ids)
                if torch.allclose(head(hidden), logits, rtol=1e-3, atol=1e-4):
                    return hidden[0], head if cap or scale != 1 or linear.bias is not None else None
        self._takes_logits = True
        return logits[0], lambda logits: logits

    def _find_parting(self, alone: Tensor) -> Parting:
        """Returns the cheapest way that gives the probe, after two other documents, the states that it has alone."""
        ids = np.array([[1, *_PROBE], [2, *_PROBE]])
        inputs = self.inputs(Batch(ids, ids, np.array([[0, 1, 1], [0, 1, 1]])))
        config = self.model.config
        has_window = any(field_of(config, name) for name in ("sliding_window", "attention_chunk_size"))
        # A mask of ours would take the place of the model's own window.
        ways: tuple[Parting, ...] = ("positions",) if has_window else ("positions", "mask")
        for parting in ways:
            with suppress(*_REFUSALS):
                first, second = self._hidden(inputs["input_ids"], **self._packing(inputs, parting))[:, 1:]
                is_as_alone = (first - alone).norm() <= 1e-3 * alone.norm()
                if is_as_alone and torch.allclose(first, second, rtol=1e-5, atol=1e-5):
                    return parting
        return "rows"


class OwnModelLoss(StockLoss):
    """Runs the whole forward pass of a user's class, and takes its logits as they are."""

    def _find_parting(self, alone: Tensor) -> Parting:
        parting = super()._find_parting(alone)
        return "positions" if parting == "rows" else parting  # It then sees across the documents of a row.


def unpacked(starts: np.ndarray, in_one_group: bool = False) -> tuple[list[np.ndarray], np.ndarray]:
    """Gives each document of packed rows a row of its own, in groups of like length.

    Returns each group's [rows, length] places in the flattened batch, and each token's place among all of those.
    A row is padded at its end, where a decoder never looks.
    """
    firsts = np.flatnonzero(starts == np.arange(starts.shape[1]))
    lengths = np.diff(firsts, append=starts.size)
    left = np.argsort(-lengths, kind="stable")
    groups = []
    is_real = []
    while len(left):
        longest = lengths[left[0]]
        padded_sizes = longest * np.arange(1, len(left) + 1)
        count = len(left) if in_one_group else (padded_sizes <= _MOST_PADDED * lengths[left].cumsum()).sum()
        group, left = left[:count, None], left[count:]
        groups.append(firsts[group] + np.minimum(np.arange(longest), lengths[group] - 1))
        is_real.append((np.arange(longest) < lengths[group]).ravel())
    real = np.flatnonzero(np.concatenate(is_real))
    return groups, real[np.argsort(np.concatenate([group.ravel() for group in groups])[real])]
