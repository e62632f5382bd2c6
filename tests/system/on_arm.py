"""ARM's dot products on the processor that QEMU_CPU names. `make test-arm` runs these."""

import os

import numpy as np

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


def test_a_product_with_blocks_takes_sdot_and_a_table_look_up(rng):
    blocks, weights = random_blocks(rng, "IQ4_NL", 20, 64)
    program = gc.compile(round_to_bytes(gc.input("x", ("m", 64))) @ decode_blocks(blocks, "IQ4_NL").T)
    x = rng.choice([-127, 127], (3, 64)).astype("float32")  # which rounding leaves as they are
    assert gc.testing.nmse(x.astype("float64") @ weights.T, program(x)) < 1e-11
    assert used_by(program) == [*expected()[:1], "tbl"]
