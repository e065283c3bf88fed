"""The Triton kernels agree with plain torch in fp32. With TRITON_INTERPRET=1, Triton runs them on a CPU."""

import os

import numpy as np
import pytest
import torch

from lmkiln.data.batching.batch import Batch, starts_of
from lmkiln.models.forward.inputs import Inputs, arrays_of
from lmkiln.models.kernels.reference import Layout, TorchKernels

pytest.importorskip("triton")
from lmkiln.models.kernels.gpu import document_attention, short_attention
from lmkiln.models.kernels.gpu.kernels import GpuKernels

IS_INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
pytestmark = [] if IS_INTERPRETED else [pytest.mark.gpu]


@pytest.fixture(params=["fp16"] if IS_INTERPRETED else ["fp16", "bf16"])
def kernels(request, monkeypatch):
    torch.manual_seed(0)
    if IS_INTERPRETED:
        monkeypatch.setattr(short_attention, "can_attend", lambda _device, _rows, length, size: length <= 128)
        monkeypatch.setattr(document_attention, "can_attend", lambda _device: True)
    return GpuKernels(request.param)


def assert_close(found, wanted, kernels):
    assert (found.float() - wanted).norm() <= 3 * torch.finfo(kernels.dtype).eps * wanted.norm()


def assert_agrees(kernels, work, activations, gains=()):
    """In the output and in every gradient."""
    results = []
    for each in (kernels, TorchKernels("fp32")):
        inputs = [x.to(DEVICE, kernels.dtype).to(each.dtype).requires_grad_() for x in activations]
        inputs += [x.to(DEVICE).clone().requires_grad_() for x in gains]
        output = work(each, *inputs)
        pull = torch.arange(output.numel(), device=DEVICE).view(output.shape).sin().to(kernels.dtype)
        results.append([output, *torch.autograd.grad(output, inputs, pull.to(output.dtype))])
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted, kernels)


@pytest.mark.parametrize(("size", "padding", "smoothing"), [(300, 20, 0.0), (50257, 47, 0.1), (8192, 0, 0.1)])
def test_cross_entropy(kernels, size, padding, smoothing):
    logits = torch.nn.functional.pad(4 * torch.randn(4, size), (0, padding)).to(DEVICE, kernels.dtype)
    targets = torch.tensor([0, -100, size - 1, 7], device=DEVICE)
    wanted = TorchKernels("fp32").cross_entropy(logits.float(), targets, smoothing, padding)
    losses, gradient = kernels.cross_entropy(logits, targets, smoothing, padding)
    torch.testing.assert_close(losses, wanted[0], rtol=1e-4, atol=1e-4)
    assert_close(gradient, wanted[1], kernels)
    assert not gradient[1].any() and not gradient[:, size:].any()


@pytest.mark.parametrize(
    ("length", "size", "key_heads", "causal"),
    [
        *[(20, 32, 2, False), (128, 64, 2, False), (50, 64, 2, True)],
        *[(150, 128, 1, True), (7, 64, 1, True), (333, 64, 2, True), (256, 32, 2, True), (300, 64, 2, False)],
    ],
)
def test_attention_on_packed_rows(kernels, length, size, key_heads, causal):
    opens = np.zeros((3, length), bool)
    opens[0, [length // 4, length // 2]] = opens[1, -1] = True
    batch = Batch(opens * 0, opens * 0, starts_of(opens))
    frequencies = 100.0 ** -torch.linspace(0, 1, size // 2, device=DEVICE)
    qkv = torch.randn(3 * length, (2 + 2 * key_heads) * size)
    gains = list(torch.rand(2, size) + 0.5) * causal

    def work(each, qkv, *gains):
        arrays = arrays_of(batch, with_boundaries=each is kernels, rounded=True)
        layout = Layout(Inputs.of(batch, arrays, DEVICE), frequencies, causal)
        return each.attention(qkv, gains or (None, None), layout, 2, 1e-6)

    assert_agrees(kernels, work, [qkv], gains)


@pytest.mark.parametrize(("source", "target"), [(9, 5), (33, 100), (140, 7)])
def test_attention_on_padded_rows(kernels, source, target):
    real = torch.arange(source, device=DEVICE) < torch.tensor([[source], [1], [source // 2]], device=DEVICE)
    encoder = torch.randn(3, source, 3 * 128)
    decoder = torch.randn(3, target, 3 * 128)
    assert_agrees(kernels, lambda each, own: each.padded_attention(own, None, real, 2, False), [encoder])
    assert_agrees(kernels, lambda each, own: each.padded_attention(own, None, None, 2, True), [decoder])
    both = [torch.randn(3, target, 128), torch.randn(3, source, 2 * 128)]
    assert_agrees(kernels, lambda each, own, other: each.padded_attention(own, other, real, 2, False), both)
