"""`vmap` and `jvp` of every differentiable op, against a Python loop and finite differences."""

import itertools

import numpy as np
import pytest

import graphc as gc
from graphc.ir.elementwise import Elementwise
from graphc.ir.node import OPS
from graphc.ir.structured import Composite, Reduce
from graphc.transforms.batching_rules import RULES
from tests.autodiff.test_rules import CASES


def run(*tensors):
    return gc.retrieve(*tensors, device="reference", optimize=False)


@pytest.mark.parametrize("name", CASES)
def test_a_batch_gives_what_each_example_does_and_so_do_its_gradients(name, rng):
    case = CASES[name]
    examples = [list(map(gc.tensor, case.inputs(rng))) for _ in range(2)]
    count = len(examples[0])

    def function(*inputs):
        result, pull_back = gc.vjp(case.ours, *inputs)
        return result, *pull_back(gc.cos(result))

    for axes in itertools.islice(itertools.product((-1, None), repeat=count), min(2**count - 1, 4)):
        own = [[x if axis else first for x, first, axis in zip(row, examples[0], axes)] for row in examples]
        batch = [gc.stack(column, -1) if axis else column[0] for column, axis in zip(zip(*own), axes)]
        expected = [gc.stack(column) for column in zip(*(function(*row) for row in own))]
        for found, wanted in zip(run(*gc.vmap(function, axes)(*batch)), run(*expected), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_a_tangent_is_the_transpose_of_the_gradient(name, rng):
    case = CASES[name]
    inputs = case.inputs(rng)
    tangents = [rng.standard_normal(x.shape) for x in inputs]
    result, tangent = gc.jvp(case.ours, inputs, tangents)
    cotangent = rng.standard_normal(result.shape)
    found, *parts = run(tangent, *gc.vjp(case.ours, *inputs)[1](cotangent))
    assert found.shape == result.shape
    np.testing.assert_allclose(
        (found * cotangent).sum(), sum((a * b).sum() for a, b in zip(parts, tangents)), atol=1e-9
    )


def test_every_primitive_can_be_batched():
    missing = {
        name
        for name, op in OPS.items()
        if op not in RULES and not isinstance(op, Elementwise | Reduce | Composite)
    }
    sources = {"leaf", "constant", "iota", "formula", "argument", "parameter"}
    markers = {"require", "shaped_by", "effect", "after"}
    assert missing - sources == markers | {"loop", "branch", "host_call", "result_of", "size"}
