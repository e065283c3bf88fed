"""A task's loss as one module around the stock model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import Batch
from lmkiln.devices.device import DTYPES
from lmkiln.models import frozen, lora
from lmkiln.models.activation_checkpoints import recomputed
from lmkiln.models.builder import Model
from lmkiln.models.compilation import compiled, layers_of
from lmkiln.models.configs import own_class_of
from lmkiln.models.forward.distillation import Head, Teacher
from lmkiln.models.forward.dropout import KeptRows, quick_dropout
from lmkiln.models.forward.inputs import Arrays, Inputs, arrays_of
from lmkiln.models.forward.output_loss import linear_loss
from lmkiln.models.forward.sampled_loss import sampled_loss
from lmkiln.models.kernels import flash
from lmkiln.models.kernels.fused import FusedKernels
from lmkiln.models.kernels.reference import TorchKernels
from lmkiln.models.token_sampler import TokenSample, TokenSampler
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


class Objective(nn.Module):
    """Wraps a model. Calling it with a batch returns the loss, summed over the batch's targets."""

    # Attention with a mask compiles anew when a length is no longer a multiple of this.
    length_multiple = 8
    minds_packing = True  # Whether a pass does other work when a row holds several documents, or padding.
    smoothing = 0.0  # Of the labels, in training.
    teacher: Teacher | None = None
    sampler: TokenSampler | None = None  # For a sampled softmax, which only lmkiln's own forward passes have.
    sample: TokenSample | None = None  # The present step's.

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__()
        self.model = model
        self.setup = setup
        self.dtype = DTYPES[setup.precision]
        self.kernels = TorchKernels(setup.precision)
        self.kernels.matmuls.install(model)
        self.is_compiled = False
        self._uses_flash = False
        self._forwards: dict[type, Callable[..., Any]] = {}  # For each kind of layer, once they are taken over.

    def forward(self, batch: Batch) -> Tensor:
        if self.teacher and self.training:
            return self.distilled_loss(batch, self.teacher)
        return self.loss(self.inputs(batch))

    def distilled_loss(self, batch: Batch, teacher: Teacher) -> Tensor:
        return teacher.token_loss(self, batch)

    def states_and_head(self, inputs: Inputs) -> tuple[Tensor, Head]:
        """Returns the final state at each target, and the function that makes logits of such states."""
        raise InputError("--teacher can't be mixed into a loss of your own. Leave it out.")

    def _linear_head(self, weight: Tensor) -> Head:
        return partial(self.kernels.matmuls.linear, weight=weight.to(self.dtype))

    def loss(self, inputs: Inputs) -> Tensor:
        """Returns the summed loss of a batch that is already on the device."""
        raise NotImplementedError

    def eval_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the loss, and whatever else the task's metrics need: a value or a row for each target."""
        return self(batch), torch.empty(0)

    def keep_states_of(self, batches: Iterable[Batch]) -> None:
        """Is told of batches whose rows will come again. A pass with frozen layers may keep their states."""

    def arrays(self, batch: Batch, rounded: bool = False) -> Arrays:
        """Returns the arrays that `loss` needs for this batch."""
        return arrays_of(batch, self._uses_flash, rounded)

    def inputs(self, batch: Batch) -> Inputs:
        return Inputs.of(batch, self.arrays(batch), self.model.device)

    @property
    def is_repeatable(self) -> bool:
        """Tells whether a pass does the same work for all inputs of the same shapes. A user's own code may not."""
        config = self.model.config
        skips_layers = any(value for name, value in vars(config).items() if name.endswith("layerdrop"))
        return not (own_class_of(config) or skips_layers or self.teacher)

    def compile_layers(self) -> None:
        """Compiles the layers and the kernels. The layers are alike, so they share one graph."""
        self._take_over_layers()
        self._forwards = {kind: compiled(forward) for kind, forward in self._forwards.items()}
        self._compile_kernels()

    def _compile_kernels(self) -> None:
        if self.dtype != torch.float32 and flash.is_available(torch.device(self.setup.device)):
            from lmkiln.models.kernels.gpu.kernels import GpuKernels  # Only torch's GPU builds have Triton.

            self.kernels = GpuKernels(self.setup.precision)
        self.kernels.compile()
        self.is_compiled = True

    def _take_over_layers(self) -> None:
        """Sends each stock layer's calls through `_run_stock`."""
        for layer in layers_of(self.model):
            self._forwards[type(layer)] = type(layer).forward
            layer.forward = partial(self._run_stock, layer)

    def _run_stock(self, layer: nn.Module, /, *arguments: Any, **named: Any) -> Any:
        """Runs a stock layer, which in training may be compiled or checkpointed."""
        if not torch.is_grad_enabled():
            return type(layer).forward(layer, *arguments, **named)
        if self.is_compiled and arguments and isinstance(arguments[0], Tensor) and arguments[0].is_floating_point():
            arguments[0].requires_grad_()  # Over a frozen embedding, the first layer would need a graph of its own.
        forward = partial(self._forwards[type(layer)], layer, **named)
        if self.setup.recompute_activations:
            return recomputed(forward, *arguments)
        return forward(*arguments)

    @contextmanager
    def _stock_pass(self) -> Iterator[None]:
        """Sets up autocast and activation checkpointing, for a block that calls the stock model."""
        if self.setup.recompute_activations and not self._forwards:
            self._take_over_layers()
        config = self.model.config
        uses_cache = getattr(config, "use_cache", False)
        if uses_cache:  # A recomputed layer would add its keys to the cache twice.
            config.use_cache = False
        try:
            with torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != torch.float32):
                yield
        finally:
            if uses_cache:
                config.use_cache = True

    def _with_targets(self, hidden: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns the flat hidden states that have a target, and those targets. If nearly all have, it returns all."""
        if 0 < len(inputs["positions"]) < 0.9 * len(hidden):
            return hidden.index_select(0, inputs["positions"]), inputs["targets"]
        return hidden, inputs["labels"].flatten()


class FastObjective(Objective):
    """Runs lmkiln's own forward pass over a stock model's parameters.

    Dropout is on the embedding and on each block's output. `stream` is the residual stream, in fp32. `update` is a
    block's output that has yet to be added to it, which the next norm's kernel does.

    A layer is attention between parts that treat each token alike. Those take flat tensors, [tokens, features],
    so each compiles once, whatever the rows and their length.
    """

    length_multiple = 1
    _layer: Callable[..., Any]
    _parts: Sequence[str] = ("_before_attention", "_after_attention")  # The methods that are compiled.

    def __init__(self, model: Model, setup: Setup, dropout: float) -> None:
        super().__init__(model, setup)
        self._dropout = dropout
        if setup.compiler == "kernels":
            self.kernels = FusedKernels(setup.precision)

    def compile_layers(self) -> None:
        for name in self._parts:
            setattr(self, name, compiled(getattr(self, name)))
        self._compile_kernels()

    def _run(self, module: nn.Module, settings: Sequence[Any], *inputs: Tensor | None) -> Any:
        """Runs `_layer` on one of the model's layers, with any FSDP gathering and activation checkpointing."""
        layer: Callable[..., Any] = partial(self._layer, module, *settings)
        if with_whole_weights := getattr(module, "with_whole_weights", None):
            layer = partial(with_whole_weights, layer)
        if self.setup.recompute_activations and torch.is_grad_enabled():
            return recomputed(layer, *inputs)
        return layer(*inputs)

    def _project(self, hidden: Tensor, *linears: nn.Linear) -> Tensor:
        """Applies linear layers that share an input in one matmul, and returns their outputs side by side."""

        def joined(tensors: Sequence[Tensor]) -> Tensor:
            return (torch.cat([*tensors]) if len(tensors) > 1 else tensors[0]).to(self.dtype)

        bases = [getattr(linear, "base_layer", linear) for linear in linears]
        if frozen.is_compact(bases[0]):
            output = torch.cat([frozen.linear(base, hidden, self.kernels.matmuls) for base in bases], 1)
            return lora.with_adapters(output, hidden, linears)
        biases = [base.bias for base in bases if base.bias is not None]
        weight = joined([base.weight for base in bases])
        output = self.kernels.matmuls.linear(hidden, weight, joined(biases) if biases else None)
        return lora.with_adapters(output, hidden, linears)

    def _output_loss(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """Returns the summed cross-entropy through the output layer. Only training samples or smooths it."""
        smoothing = self.smoothing if self.training else 0.0
        if not (self.training and self.sample):
            return linear_loss(hidden, weight, targets, self.kernels, smoothing)
        is_sparse = self.model.get_input_embeddings().sparse  # The optimizer chooses it, for both tables.
        return sampled_loss(hidden, weight, targets, self.sample, self.kernels, smoothing, is_sparse)

    def _layer_norm(self, norm: nn.LayerNorm, x: Tensor) -> Tensor:
        """Applies the norm in fp32, even where FSDP has gathered the weights in half precision."""
        bias = None if norm.bias is None else norm.bias.float()
        return F.layer_norm(x.float(), norm.normalized_shape, norm.weight.float(), bias, norm.eps)

    def _drop(self, x: Tensor, kept: KeptRows | None = None) -> Tensor:
        """Applies dropout to [tokens, features] in training."""
        if not (self.training and self._dropout):
            return x
        return F.dropout(x, self._dropout) if self.is_compiled else quick_dropout(x, self._dropout, kept)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Turns off dropout and gradients inside the block, for the tiny passes that find out how a model behaves."""
    was_training = model.training
    if was_training:  # Going through all the modules takes as long as a small model's pass.
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()


@torch.no_grad()
def eval_step(objective: Objective, reporter: Reporter, batch: Batch) -> tuple[float, np.ndarray]:
    """Runs the objective's `eval_step` in micro-batches, and returns the summed loss and the joined outputs."""
    if objective.training or objective.model.training:
        objective.eval()
    results = []
    for part in batch.split(objective.setup.micro_batch_tokens):
        results.append(objective.eval_step(part))
        reporter.progress()
    losses, outputs = zip(*results, strict=True)
    return float(torch.stack(losses).sum()), torch.cat(outputs).cpu().numpy()
