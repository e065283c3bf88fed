"""Frozen matrices in half precision or 4 bits compute what their values in fp32 would, and leave no wide copy."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from families import small_model
from safetensors.torch import load_file, save_file
from support import read_json

from lmkiln.config.options import LoraOptions
from lmkiln.config.plan import Setup
from lmkiln.data.batching.blocks import random_batch
from lmkiln.models import frozen
from lmkiln.models.configs import read_config
from lmkiln.models.forward.decoder import decoder_loss
from lmkiln.models.frozen_base import FrozenBase
from lmkiln.runs.checkpoints import frozen_hash
from lmkiln.tasks.kinds import DECODER
from lmkiln.util.files import write_json

CPU = torch.device("cpu")


def adapted(family, folder):
    small_model(family).bfloat16().save_pretrained(folder)
    base = FrozenBase(str(folder), read_config(str(folder)), DECODER)
    model = base.with_adapters(base.precision(), LoraOptions(rank=2))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def loss_and_gradients(model, precision):
    """Also returns the shapes of the fp32 tensors that the backward pass was given."""
    kept = set()

    def note(tensor):
        kept.add((tensor.dtype, *sorted(tensor.shape)))
        return tensor

    objective = decoder_loss(model, Setup(precision=precision)).train()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = objective(random_batch(1, 11, 300))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss.item(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)]), kept


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    ("storage", "precision"), [("bf16", "fp32"), ("nf4", "fp32"), ("bf16", "bf16"), ("nf4", "fp16")]
)
def test_compact_matrices_train_as_their_values_do(family, storage, precision, tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = adapted(family, tmp_path)
    wide = copy.deepcopy(model).float()
    layers = [
        getattr(module, name)
        for module, name in frozen.matrices(wide)
        if not (frozen.is_table(wide, module) or getattr(module, name).requires_grad)
    ]
    before = frozen_hash(wide)
    for weight in layers if storage == "nf4" else []:
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    frozen.hold(model, storage, CPU)
    assert frozen_hash(model) == before

    loss, gradients, kept = loss_and_gradients(model, precision)
    expected, expected_gradients, _ = loss_and_gradients(wide, "fp32")
    tolerance = 1e-4 if precision == "fp32" else 0.1
    assert loss == pytest.approx(expected, rel=tolerance / 10)
    assert (gradients - expected_gradients).norm() < tolerance * expected_gradients.norm()
    assert not kept & {(dtype, *sorted(x.shape)) for x in layers for dtype in (torch.float32, torch.float16)}
    held = sum(x.nbytes for x in model.parameters() if not x.requires_grad)
    assert held < (0.52 if storage == "bf16" else 0.35) * 4 * wide.num_parameters()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings from /proc")
def test_loading_copies_no_matrix(tmp_path):
    model = adapted("llama", tmp_path)
    frozen.hold(model, "bf16", CPU)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    matrices = [x for x in model.parameters() if x.ndim == 2 and not x.requires_grad]
    assert len(matrices) == 30 and all(any(x.data_ptr() in span for span in spans) for x in matrices)


def test_the_files_tell_the_precision_when_the_config_is_wrong(tmp_path):
    small_model("llama").half().save_pretrained(tmp_path)
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | {"dtype": "bfloat16"})
    assert FrozenBase(str(tmp_path), read_config(str(tmp_path)), DECODER).precision() == "fp16"


def test_a_base_that_is_published_in_fp8_is_widened(tmp_path):
    small_model("llama").bfloat16().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    rounded = {name: (4 * x).to(torch.float8_e4m3fn) for name, x in weights.items() if "_proj" in name}
    scales = {f"{name}_scale_inv": torch.full((len(x) // 32, x.shape[1] // 32), 0.25) for name, x in rounded.items()}
    save_file(weights | rounded | scales, tmp_path / "fp8", {"format": "pt"})
    (tmp_path / "fp8").replace(tmp_path / "model.safetensors")
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | {"quantization_config": quantization})
    base = FrozenBase(str(tmp_path), read_config(str(tmp_path)), DECODER)
    model, _ = base.load(base.precision())
    assert "quantization_config" not in model.config.to_dict()
    assert all(model.get_parameter(name).equal(x.bfloat16() / 4) for name, x in rounded.items())
