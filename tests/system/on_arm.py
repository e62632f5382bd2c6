"""ARM's dot products on the processor that QEMU_CPU names. `make test-arm` runs these."""

import os

import numpy as np
import pytest

import graphc as gc
from graphc.backends.llvm.host import this_host
from graphc.tensors.blocks import decode_blocks
from graphc.tensors.quantized import round_to_bytes
from tests.tensors.test_blocks import random_blocks

INSTRUCTIONS = {"cortex-a72": [], "neoverse-n1": ["sdot"], "max": ["sdot", "bfdot"]}


def expected():
    return INSTRUCTIONS[os.environ["QEMU_CPU"].partition(",")[0]]


def used_by(program):
    texts = [
        library.text
        for kernel in program._runner.compilation.executable.kernels
        for library in (kernel.library, *kernel.library._imports.values())
    ]
    return [name for name in ("sdot", "bfdot", "tbl") if any(f"neon.{name}" in text for text in texts)]


def test_the_dot_products_are_detected():
    assert [dots.instruction.split(".")[2] for dots in this_host().dots] == expected()


def test_a_product_of_bytes_takes_sdot_where_there_is_one(rng):
    x, weight = (rng.integers(-128, 128, shape, "int8") for shape in [(7, 70), (70, 33)])
    program = gc.compile(gc.input("x", ("m", 70), "int8").astype("int32") @ gc.tensor(weight).astype("int32"))
    np.testing.assert_array_equal(program(x), x.astype("int32") @ weight)
    assert used_by(program) == expected()[:1]


@pytest.mark.parametrize(("name", "look_ups"), [("IQ4_NL", ["tbl"]), ("Q8_0", []), ("Q4_K", [])])
def test_a_product_with_blocks_takes_sdot_and_any_table_look_up(name, look_ups, rng):
    blocks, weights = random_blocks(rng, name, 20, 256)
    program = gc.compile(round_to_bytes(gc.input("x", ("m", 256))) @ decode_blocks(blocks, name).T)
    x = rng.choice([-127, 127], (3, 256)).astype("float32")  # which rounding leaves as they are
    assert gc.testing.nmse(x.astype("float64") @ weights.T, program(x)) < 1e-11
    assert used_by(program) == expected()[:1] + look_ups


def test_a_product_of_bfloat16_takes_bfdot_where_there_is_one(rng):
    x, weight = (rng.integers(-1, 2, shape).astype(gc.bfloat16) for shape in [(7, 70), (70, 33)])
    program = gc.compile(gc.input("x", ("m", 70), "bfloat16") @ gc.tensor(weight))
    np.testing.assert_array_equal(
        program(x).astype("float32"), x.astype("float32") @ weight.astype("float32")
    )
    assert used_by(program) == expected()[1:]
