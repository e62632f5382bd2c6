"""The gradients of many small slices and gathers are added where they lie."""

import numpy as np
import pytest
import torch

import graphc as gc

STEPS = 12
PICKS = {
    "rows": lambda x, i: x[i],
    "overlapping boxes": lambda x, i: x[i : i + 3, 1:3],
    "reversed and strided": lambda x, i: (
        x[i : i + 4 : 2].flip(0) if isinstance(x, torch.Tensor) else x[i + 2 :: -2][:2]
    ),
    "from the end": lambda x, i: x[-1 - i, 2],
    "repeated indices": lambda x, i: x[np.array([i, 3, i])],
    "some of them whole": lambda x, i: x if i % 4 == 0 else x[i],
}


def loss(pick, x):
    return sum((pick(x, i) * pick(x, i) * (i + 1)).sum() for i in range(STEPS))


@pytest.mark.parametrize("rows", [16, "n"])
@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_gradients_of_many_parts_match_pytorch(pick, rows, rng):
    x, twin = gc.input("x", (rows, 4)), torch.tensor(rng.normal(size=(16, 4)), requires_grad=True)
    (first,) = torch.autograd.grad(loss(pick, twin), twin, create_graph=True)
    (second,) = torch.autograd.grad((first**2).sum(), twin)
    gradient = gc.grad(loss(pick, x), x)
    found = gc.compile([gradient, gc.grad((gradient**2).sum(), x)], "reference")(x=twin.detach().numpy())
    for value, expected in zip(found, (first, second)):
        np.testing.assert_allclose(value, expected.detach().numpy(), rtol=1e-5)


def test_sixteen_bit_parts_are_rounded_once(device):
    x, weights = gc.input("x", (64,), "float16"), [1] * 5 + [2048] + [1] * 5
    total = sum(x[: i + 1][0].astype("float32") * weight for i, weight in enumerate(weights))
    assert gc.compile(gc.grad(total, x), device)(x=np.ones(64)).tolist() == [2058] + [0] * 63
