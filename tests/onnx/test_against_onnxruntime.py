"""Seeded random nodes agree with ONNX Runtime in every opset, at fixed and at dynamic sizes.

`GRAPHC_TEST_NODES=COUNT:FIRST` runs that many seeds of each op in each opset, from that seed.
"""

import os

import numpy as np
import pytest

from tests.onnx import changed_ops, random_nodes
from tests.onnx.single_node import compared, opsets_of

DRAWS = random_nodes.DRAWS | changed_ops.DRAWS
COUNT, _, FIRST = os.environ.get("GRAPHC_TEST_NODES", "").partition(":")
NEWEST_COMPARED = 27  # ONNX Runtime lacks some ops of later opsets, which the node tests hold


def check(op, opset, device, count):
    first = int(FIRST or 0)
    runs = [
        (seed, difference)
        for seed in range(first, first + count)
        for difference in compared(DRAWS[op](np.random.default_rng([seed, opset]), op, opset), device)
    ]
    assert not "\n".join(f"seed {seed}: {difference}" for seed, difference in runs if difference)
    return len(runs)


def compared_opsets(op):
    return [opset for opset in opsets_of(op) if opset <= NEWEST_COMPARED]


@pytest.mark.parametrize("op", DRAWS)
def test_every_opset_of_an_op(op):
    count = int(COUNT or (16 if op in random_nodes.DRAWS else 6))
    for opset in compared_opsets(op):
        runs = check(op, opset, "reference", count)
        assert runs >= count // 2, f"ONNX Runtime refuses most nodes of opset {opset}"


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_compiled_devices(device):
    count = max(int(COUNT or 0) // 20, 1)
    runs = sum(check(op, compared_opsets(op)[-1], device, count) for op in random_nodes.DRAWS)
    assert runs >= count * len(random_nodes.DRAWS)
