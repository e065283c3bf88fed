"""Low-rank adapters, through peft. adapter_files.py saves and merges them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmkiln.config.options import LoraOptions
from lmkiln.models.builder import Model, backbone_of
from lmkiln.util.errors import InputError, did_you_mean, import_extra


def has_adapters(model: Model) -> bool:
    return any(hasattr(module, "lora_A") for module in model.modules())


def with_adapters(output: Tensor, hidden: Tensor, linears: Sequence[Any]) -> Tensor:
    """Adds the adapters' part to the joined output of layers that share an input.

    Without dropout, that takes two matmuls for them all.
    """
    adapted = [linear for linear in linears if hasattr(linear, "lora_A")]
    if not adapted:
        return output
    down = torch.cat([linear.lora_A["default"].weight for linear in adapted])
    ups = []
    for linear in linears:
        if hasattr(linear, "lora_A"):
            ups.append(linear.lora_B["default"].weight * linear.scaling["default"])
        else:
            ups.append(down.new_zeros(linear.out_features, 0))
    dropout = adapted[0].lora_dropout["default"]
    if dropout.training and isinstance(dropout, nn.Dropout):  # As in peft, each adapter has a draw of its own.
        downs = down.to(hidden.dtype).chunk(len(adapted))
        narrow = torch.cat([dropout(hidden) @ each.T for each in downs], 1)
    else:
        narrow = hidden @ down.to(hidden.dtype).T
    return torch.addmm(output, narrow, torch.block_diag(*ups).to(hidden.dtype).T)


@contextmanager
def without_adapters(model: Model) -> Iterator[None]:
    """Scales the adapters to nothing inside the block. peft's own switch would be missed by lmkiln's passes."""
    scalings = [module.scaling for module in model.modules() if hasattr(module, "lora_A")]
    scales = [scaling["default"] for scaling in scalings]
    for scaling in scalings:
        scaling["default"] = 0.0
    try:
        yield
    finally:
        for scaling, scale in zip(scalings, scales, strict=True):
            scaling["default"] = scale


def add_adapters(model: Model, options: LoraOptions, also_trained: list[nn.Parameter]) -> None:
    """Adds adapters, and freezes all else but `also_trained`, which are the weights that the base model lacked."""
    peft = import_extra("peft", "lora", "--lora.rank")
    assert options.rank
    settings = peft.LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha or 2 * options.rank,
        lora_dropout=options.dropout,
        target_modules=_targets(model, options.targets),
    )
    with warnings.catch_warnings(action="ignore"):  # It warns that it has noticed GPT-2's transposed weights.
        peft.inject_adapter_in_model(settings, model)
    for parameter in also_trained:
        parameter.requires_grad_()


def _targets(model: Model, wanted: list[str] | None) -> list[str]:
    """Returns the names of the backbone's linear layers that end in one of `wanted`, or of them all."""
    inside = set(backbone_of(model).modules()) - {model.get_output_embeddings()}
    # A router's class may return more than a product. Mamba's kernels read some layers' weights, and skip the layers.
    unsuited = ("pooler", "router", "dt_proj", "mixer.out_proj", "mamba.out_proj")
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in inside and not any(part in name for part in unsuited)
    ]
    known = sorted({name.rpartition(".")[2] for name in layers})
    for ending in wanted or []:
        if not any(name.endswith("." + ending) for name in layers):
            raise InputError(
                f"--lora.targets {ending}: this model has no such layer.{did_you_mean(ending, known)} "
                f"Its layers are: {', '.join(known)}."
            )
    return [name for name in layers if not wanted or name.endswith(tuple("." + ending for ending in wanted))]
