"""Products in 16-bit integers are those of fp32, to a few parts in ten thousand."""

import random

import pytest
import torch
from support import needs_int16

from lmkiln.models.kernels.matmuls import matmuls_for

pytestmark = needs_int16


def laid_out(choose, *shape):
    """In rows, in columns, or as part of something larger."""
    kind = choose(["rows", "columns", "slice", "strided"])
    if kind == "columns":
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).mT
    wider = torch.randn(*shape[:-1], 2 * shape[-1] + 1)
    return {"rows": torch.randn(shape), "slice": wider[..., 1 : shape[-1] + 1], "strided": wider[..., 1::2]}[kind]


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_and_layout_agrees_with_fp32(seed):
    choose = random.Random(seed).choice
    multiply = matmuls_for("int16").multiply
    torch.manual_seed(seed)
    for _ in range(50):
        rows, columns, depth = (choose([0, 1, 3, 16, 17, 64, 130, 256, 272, 531]) for _ in range(3))
        stack = choose([(), (1,), (3,)])
        a = laid_out(choose, *stack, rows, depth)
        b = laid_out(choose, *stack, depth, columns)
        addend = choose([None, torch.randn(columns), laid_out(choose, *stack, rows, columns)])
        if addend is None:
            found = multiply(a, b)
            expected = a @ b
        else:
            found = multiply(a, b, addend, alpha=0.5, beta=-2)
            expected = 0.5 * a @ b - 2 * addend
        bound = 2e-4 * a.norm(dim=-1, keepdim=True) * b.norm(dim=-2, keepdim=True) + 1e-6
        assert found.shape == expected.shape and ((found - expected).abs() <= bound).all()


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_sums_do_not_overflow_where_both_sides_are_alike(size):
    a = size * torch.cat([torch.ones(1, 256), -torch.ones(1, 256), torch.eye(256)[:2], torch.zeros(1, 256)])
    assert torch.allclose(matmuls_for("int16").multiply(a, a.T), a @ a.T, rtol=1e-3, atol=0)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_is_not_finite_shows_in_the_result(value):
    a = torch.randn(20, 40)
    b = torch.randn(40, 20)
    a[3, 5] = b[7, 11] = value
    finite = matmuls_for("int16").multiply(a, b).isfinite()
    assert torch.equal(finite, (a @ b).isfinite())


def test_threads_change_nothing():
    a = torch.randn(300, 700)
    b = torch.randn(700, 300)
    before = torch.get_num_threads()
    results = []
    for threads in (3, before):
        torch.set_num_threads(threads)
        results.append(matmuls_for("int16").multiply(a, b))
    assert torch.equal(*results)
