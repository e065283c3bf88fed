"""Any decoder's summed loss on packed rows, through the stock model's own forward pass."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.models.builder import Model
from lmkiln.models.forward.inputs import Inputs, arrays_of
from lmkiln.models.forward.objective import Objective, in_eval_mode
from lmkiln.models.forward.output_loss import chunk_size, head_loss, linear_loss
from lmkiln.models.kernels import flash
from lmkiln.util.errors import InputError


class StockLoss(Objective):
    """Runs any decoder through its own backbone.

    Families differ in ways that no config field tells reliably, so some tiny forward passes find out how this one
    makes its logits and keeps documents apart.
    """

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        with in_eval_mode(model):
            self._head = self._find_head()
            self._needs_mask = self._documents_leak()
            self._uses_flash = self._try_flash()

    def loss(self, inputs: Inputs) -> Tensor:
        model = self.model
        packing = self._flash_packing(inputs) if self._uses_flash else self._packing(inputs, self._needs_mask)
        with self._stock_pass():
            hidden = self._hidden(inputs["input_ids"], **packing).flatten(0, 1)
            hidden, targets = self._with_targets(hidden, inputs)
            if self._head is not None:
                return head_loss(hidden, self._head, targets, chunk_size(model.config.vocab_size, model.device))
        return linear_loss(hidden.to(self.dtype), model.get_output_embeddings().weight, targets, self.kernels)

    def _hidden(self, input_ids: Tensor, **packing: Tensor) -> Tensor:
        hidden: Tensor = self.model.base_model(input_ids=input_ids, use_cache=False, **packing)[0]
        return hidden

    def _packing(self, inputs: Inputs, with_mask: bool) -> dict[str, Tensor]:
        """Returns the model's arguments that keep a row's documents apart: restarted positions, and perhaps a mask."""
        if not inputs.batch.is_packed:
            return {}
        starts = inputs["starts"]
        columns = torch.arange(starts.shape[1], device=starts.device)
        if not with_mask:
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
        if self._needs_mask or not flash.suits(model, torch.device(self.setup.device), self.dtype):
            return False
        ids = np.arange(1, 11).reshape(2, 5)
        batch = Batch(ids, ids, np.array([[0, 0, 2, 2, 2], [0] * 5]))
        inputs = Inputs.of(batch, arrays_of(batch, with_boundaries=True), model.device)
        expected = self._hidden(inputs["input_ids"], **self._packing(inputs, with_mask=False))
        flash.install(model)
        with suppress(RuntimeError, TypeError, ValueError):
            found = self._hidden(inputs["input_ids"], **self._flash_packing(inputs))
            if torch.allclose(found, expected, rtol=1e-3, atol=1e-3):
                return True
        model.set_attn_implementation("sdpa")
        return False

    def _find_head(self) -> Callable[[Tensor], Tensor] | None:
        """Returns the function from hidden states to logits, or None for a plain matrix, which has the faster loss."""
        model = self.model
        config = model.config
        ids = torch.arange(1, 3, device=model.device)[None]
        linear = model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = linear(hidden) * scale
            return torch.tanh(logits / cap) * cap if cap else logits

        if not torch.allclose(head(self._hidden(ids)), model(input_ids=ids).logits, rtol=1e-3, atol=1e-4):
            raise InputError(f"lmkiln can't reproduce the logits of a {config.model_type} model. Choose another.")
        return head if cap or scale != 1 or linear.bias is not None else None

    def _documents_leak(self) -> bool:
        """Tells whether restarted positions alone fail to separate documents, so that a mask is needed."""
        ids = np.array([[1, 3], [2, 3]])
        inputs = self.inputs(Batch(ids, ids, np.array([[0, 1], [0, 1]])))
        for with_mask in (False, True):
            with suppress(RuntimeError, TypeError, ValueError):
                hidden = self._hidden(inputs["input_ids"], **self._packing(inputs, with_mask))
                if torch.allclose(hidden[0, 1], hidden[1, 1], rtol=1e-5, atol=1e-5):
                    return with_mask
        raise InputError(
            f"A {self.model.config.model_type} model can't keep the documents of a packed row apart. Choose another."
        )


class OwnModelLoss(StockLoss):
    """Runs the whole forward pass of a user's class, which can do anything, and takes its logits as they are."""

    def _hidden(self, input_ids: Tensor, **packing: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False, **packing).logits
        return logits

    def _find_head(self) -> Callable[[Tensor], Tensor]:
        self._hidden(torch.arange(1, 3, device=self.model.device)[None])  # Any error in it shows here, in full.
        return lambda logits: logits

    def _documents_leak(self) -> bool:
        with suppress(InputError):
            return super()._documents_leak()
        return False  # It ignores positions and masks, so it sees across the documents of a row.
