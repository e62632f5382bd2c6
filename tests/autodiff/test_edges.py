"""Gradients where a function has a kink, a tie, a zero or an infinity."""

from math import inf

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc

on_the_host = pytest.mark.parametrize("device", ["reference", "cpu"])


def gradients(function, *values, device):
    leaves = [gc.tensor(np.array(value, "float32")) for value in values]
    return gc.retrieve(*gc.grad(function(*leaves).sum(), leaves), device=device)


def test_kinks_ties_and_repeated_indices(device):
    x, other, table = gc.tensor([-1.0, 0.0, 1.0, 2.0]), gc.tensor([0.0, 0.0, 0.0, 2.0]), gc.tensor([7.0])
    expected = {
        gc.grad(gc.relu(x).sum(), x): [0, 0, 1, 1],
        gc.grad(abs(x).sum(), x): [-1, 0, 1, 1],
        gc.grad(gc.clip(x, 0, 1).sum(), x): [0, 1, 1, 0],
        gc.grad(gc.maximum(x, other).sum(), x): [0, 0.5, 1, 0.5],
        gc.grad(gc.maximum(x, other).sum(), other): [1, 0.5, 0, 0.5],
        gc.grad(gc.minimum(x, other).sum(), x): [1, 0.5, 0, 0.5],
        gc.grad(abs(x[:3]).max(), x): [-0.5, 0, 0.5, 0],
        gc.grad((table[[0, 0]] * [0.2, 0.3]).sum(), table): [0.5],
    }
    for found, wanted in zip(gc.retrieve(*expected, device=device), expected.values()):
        assert_array_equal(found, wanted)


def test_a_row_with_every_key_masked_has_zero_gradients(device):
    q, k, v = (
        gc.tensor([[1.0, 2.0], [3.0, 4.0]]),
        gc.tensor(np.eye(2, dtype="f")),
        gc.tensor([[1.0, 2], [3, 4]]),
    )
    masks = np.array([[True, True], [False, False]]), np.array([[0, 0], [-inf, -inf]], "float32")
    first_row_alone, *masked = gc.compile(
        [
            gc.grad(gc.attention(rows, k, v, mask).sum(), [q, k, v])
            for rows, mask in zip([q[:1], q, q], [None, *masks])
        ],
        device,
    )()
    for found in masked:
        assert_array_equal(found[0][1], 0)
        assert_allclose(found, first_row_alone, rtol=1e-5)


FAR = [-1e4, -100.0, 0.0, 100.0, 1e4]
AWKWARD = {
    "powers of zero": (lambda x: x**0 + x**1 + x**2 + x**2.5, None, [0.0, 1.0]),
    "zero to a power": (lambda a, b: a**b, None, [0.0, 0.0, 2.0], [0.0, 2.0, 0.0]),
    "a negative base": (lambda x: x**3, None, [-2.0]),
    "prod with zeros": (lambda x: x.prod(1), None, [[2.0, 3, 4], [2, 0, 4], [0, 3, 0]]),
    "std of equals": (lambda x: x.std(1, correction=0), None, [[2.0, 2, 2], [1, 2, 4]]),
    "saturation": (lambda x: x.sigmoid() + x.tanh() + x.erf(), None, FAR),
    "gelu": (gc.gelu, F.gelu, FAR),
    "gelu tanh": (lambda x: gc.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), FAR),
    "silu": (gc.silu, F.silu, FAR),
    "masked softmax": (lambda x: x.softmax(0)[1] + x.log_softmax(0)[2], None, [-inf, 1000.0, 1001.0]),
    "masked logsumexp": (lambda x: x.logsumexp(0), None, [-inf, 1.0, 2.0]),
    "a tiny divisor": (lambda a, b: a / b, None, [1e-30], [1e-25]),
    "a huge divisor": (lambda a, b: a / b, None, [1e30], [1e25]),
    "norm of equals": (lambda x: gc.layer_norm(x)[0], lambda x: F.layer_norm(x, (3,))[0], [5.0, 5.0, 5.0]),
    "norm of zeros": (lambda x: gc.rms_norm(x)[0], lambda x: F.rms_norm(x, (2,), eps=1e-5)[0], [0.0, 0.0]),
    "tied pool": (lambda x: gc.max_pool2d(x, 2, 1), lambda x: F.max_pool2d(x, 2, 1), np.ones((1, 3, 3))),
    "infinite maximum": (lambda x: x.max(), None, [inf, 1.0, inf]),
}


@on_the_host
@pytest.mark.parametrize("name", AWKWARD)
def test_finite_where_pytorch_is(name, device):
    ours, theirs, *values = AWKWARD[name]
    leaves = [torch.tensor(value, dtype=torch.float32, requires_grad=True) for value in values]
    expected = torch.autograd.grad((theirs or ours)(*leaves).sum(), leaves)
    for found, wanted in zip(gradients(ours, *values, device=device), expected):
        assert np.isfinite(found).all()
        assert_allclose(found, wanted, rtol=1e-4, atol=1e-30)


@on_the_host
def test_higher_gradients_at_zero(device):
    x = gc.tensor([0.0, 0.0, 0.0])
    product, square = x.prod(), (x**2).sum()
    for at in range(3):
        product, square = gc.grad(product, x)[at], gc.grad(square, x)[0]
    assert gc.retrieve(product, square, device=device) == (1, 0)


@on_the_host
def test_many_16_bit_contributions_add_up_in_float32(device):
    x = gc.tensor(np.ones(1, gc.bfloat16))
    parts = [gc.tensor(np.array([value], gc.bfloat16)) for value in [1, 1, 256, 1, 1]]
    assert gc.grad(sum((x * part).sum() for part in parts), x).numpy(device=device) == [260]
