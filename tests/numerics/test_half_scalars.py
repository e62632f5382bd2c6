"""Numbers and dims beside float16 and bfloat16 tensors."""

import operator

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import graphc as gc

HALVES = ["float16", "bfloat16"]
VALUES = np.float32([0.001, 0.1, -1.5, 3, 777, 1000, 2048, -60000, 3e-5, 0, np.inf])
IN_RANGE, OUT_OF_RANGE = [0.1, 0.999, 2049, 3e-6], [65536.0, 70001, -1e9, 1e-8]


def assert_equals_pytorch(cases, dtype, device):
    x, twin = gc.tensor(VALUES, dtype), torch.tensor(VALUES).to(getattr(torch, dtype))
    found = gc.stack([op(x, number) for op, number in cases]).astype("float32").numpy(device=device)
    assert_array_equal(found, [op(twin, number).float() for op, number in cases])


@pytest.mark.parametrize("dtype", HALVES)
def test_a_factor_or_divisor_is_not_rounded_first(dtype, device):
    ops = operator.mul, operator.truediv, lambda x, number: number * x
    assert_equals_pytorch([(op, number) for op in ops for number in IN_RANGE + OUT_OF_RANGE], dtype, device)


@pytest.mark.parametrize("dtype", HALVES)
def test_terms_and_comparisons_round_the_number_as_pytorch(dtype):
    cases = [(op, number) for op in (operator.add, operator.sub, operator.mod) for number in IN_RANGE[:3]]
    cases += [
        (op, number) for op in (operator.eq, operator.lt, operator.ge) for number in IN_RANGE + OUT_OF_RANGE
    ]
    assert_equals_pytorch(cases, dtype, "reference")


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x + 70000,
        lambda x: 70000 - x,
        lambda x: 1e6 / x,
        lambda x: 1e6 // x,
        lambda x: x % 70000,
        lambda x: 500000.0 ** (x / -2048),
        lambda x: 1e-8 ** (x / 2048),
    ],
)
def test_a_number_beyond_float16_keeps_its_range(formula):
    values = np.float16([-60000, 512, 1024, 60000])
    with np.errstate(over="ignore"):
        expected = formula(values.astype("float64")).astype("float16")
    assert_array_equal(formula(gc.tensor(values)).numpy(device="reference"), expected, strict=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_dim_gives_what_its_number_gives(dtype, device):
    def results(x, n):
        return gc.stack([x / n, x * n, x + n, n - x, n / x, x // n, x * (1 / n), x * n**-0.5]).astype(
            "float32"
        )

    x = gc.tensor([0.001, 1000, -60000], dtype)
    program = gc.compile(results(x, gc.dim("n")), device)
    for n in (3, 2049, 70000):
        assert_array_equal(program(n=n), results(x, n).numpy(device="reference"))


def test_dividing_by_a_size_or_a_count_equals_pytorch(device):
    x, twin = gc.input("x", ("n",), "float16"), torch.full((70000,), 1000, dtype=torch.float16)
    found = gc.compile([(x / x.shape[0])[0], x[0] / (x > 0).sum(), x.mean()], device)(x=twin)
    assert found == [(twin / len(twin))[0].item(), (twin[0] / (twin > 0).sum()).item(), 1000]


def test_the_gradient_of_a_scaled_tensor_is_scaled_once():
    x = gc.Parameter([1.0], dtype="float16")
    assert gc.grad((x * 65536.0 / 131072).sum(), x).numpy(device="reference") == 0.5
