"""GGUF's block formats against the gguf package, and products with them."""

import copy
import pickle

import gguf
import numpy as np
import pytest

import graphc as gc
from graphc.nn.quantized_weight import BlockWeight
from graphc.tensors.blocks import FORMATS, decode_blocks
from graphc.tensors.quantized import round_to_bytes

HALVES = {"Q6_K": [208]} | dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def random_blocks(rng, name, *shape):
    """Any bytes but for finite scales, and the weights that gguf makes of them."""
    own = FORMATS[name]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // own.size, own.nbytes), "uint8")
    for at in HALVES.get(name, [0]):
        blocks[..., at : at + 2] = (
            rng.normal(0, 0.01, (*blocks.shape[:-1], 1)).astype("float16").view("uint8")
        )
    blocks = blocks.reshape(*shape[:-1], -1)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def test_every_format_decodes_to_the_bits_of_the_gguf_package(device, rng):
    cases = {name: random_blocks(rng, name, 2, 3, 512) for name in FORMATS}
    found = gc.compile({name: decode_blocks(blocks, name) for name, (blocks, _) in cases.items()}, device)()
    assert [
        name for name, (_, expected) in cases.items() if found[name].tobytes() != expected.tobytes()
    ] == []


@pytest.mark.parametrize(
    ("blocks", "name", "error"),
    [(np.zeros(18, "uint8"), "Q2_K", gc.DTypeError), (np.zeros(18), "Q4_0", gc.DTypeError),
     (np.zeros(19, "uint8"), "Q4_0", gc.ShapeError)],
)  # fmt: skip
def test_what_is_no_blocks_is_refused(blocks, name, error):
    with pytest.raises(error, match="decode_blocks"):
        decode_blocks(blocks, name)


def rounded(x):
    runs = x.reshape(*x.shape[:-1], -1, 32)
    peak = np.maximum(abs(runs).max(-1, keepdims=True), np.float32(1e-30))
    return (np.round(runs * (127 / peak)) * (peak / 127)).reshape(x.shape)


@pytest.mark.parametrize("rounds", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_a_product_on_the_cpu_reads_blocks_and_no_row_depends_on_others(name, rounds, rng):
    (blocks, weights), x = random_blocks(rng, name, 300, 512), gc.input("x", ("m", 512))
    program = gc.compile(
        (round_to_bytes(x) if rounds else x) @ decode_blocks(blocks, name).T + 1, "cpu", threads=3
    )
    values = rng.standard_normal((111, 512), "float32") * rng.lognormal(0, 3, (111, 1)).astype("float32")
    values[3], expected = 0, (rounded if rounds else np.array)(values).astype("float64") @ weights.T + 1
    expected[3], found = 1, program(values)
    assert max(map(gc.testing.nmse, expected, found)) < 1e-11
    for count in range(9):
        assert np.array_equal(program(values[50 : 50 + count]), found[50 : 50 + count])
    assert program.stats.kernels == 1 and program.peak_memory(m=1) == 4 * 300


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K"])
def test_a_product_with_rounded_activations_on_every_device(name, device, rng):
    (blocks, weights), x = random_blocks(rng, name, 5, 256), rng.standard_normal((2, 3, 256), "float32")
    x[0, 0, 40], x[0, 1, 99] = np.inf, np.nan
    found = (round_to_bytes(gc.input("x", x.shape).set(x)) @ decode_blocks(blocks, name).T).numpy(
        device=device
    )
    with np.errstate(all="ignore"):
        assert gc.testing.nmse(rounded(x).astype("float64") @ weights.T, found) < 1e-11


@pytest.mark.parametrize("matrices", [(), (5,)])
def test_large_weights_are_packed_piece_by_piece_and_again_when_a_run_updates_them(
    matrices, monkeypatch, rng
):
    monkeypatch.setattr("graphc.backends.llvm.layouts.blocks._PIECE", 4096)
    (first, weights), (second, later) = (random_blocks(rng, "Q5_1", *matrices, 75, 96) for _ in range(2))
    leaf, x = gc.tensor(first), rng.standard_normal((*matrices, 3, 96), "float32")
    y = gc.input("x", x.shape) @ decode_blocks(leaf, "Q5_1").mT
    reading, updating = gc.compile(y, "cpu"), gc.compile(y, "cpu", updates={leaf: gc.tensor(second)})
    for program, own in ((reading, weights), (updating, weights), (updating, later), (reading, later)):
        assert gc.testing.nmse(x @ own.mT, program(x)) < 1e-11


def stacked_weights(kind, rng, columns=40):
    if kind in FORMATS:
        blocks, weights = random_blocks(rng, kind, 4, columns, 256)
        return BlockWeight(gc.tensor(blocks), kind, gc.float32), weights
    layer = gc.nn.Linear(0, 0)
    layer.weight = gc.Parameter(
        rng.standard_normal((4, columns, 256)), dtype="float32" if kind == 4 else kind
    )
    return (gc.nn.quantize(layer, 4) if kind == 4 else layer).weight, layer.weight.numpy().astype("float64")


@pytest.mark.parametrize("kind", ["Q5_K", 4, "float32", "bfloat16"])
def test_rows_pick_matrices_that_stay_packed(kind, rng):
    weight, values = stacked_weights(kind, rng)
    program = gc.compile(
        gc.input("x", ("m", 2, 256)) @ weight[gc.input("picks", ("m",), "int64")].mT, "cpu", threads=2
    )
    for picks in ([], [2], [3, 3, 3, -1, 0, 1, 0, 0, 0, 0, 0, 2] * 9):
        x = rng.standard_normal((len(picks), 2, 256), "float32")
        assert gc.testing.nmse(x @ values[picks].mT, program(x, np.array(picks, int))) < 1e-11
    assert program._runner.compilation.plan.launches[-1].kernel.matrix and program.peak_memory(m=1) < 1000
    with pytest.raises(gc.IndexRangeError):
        program(x[:1], [10**12])


@pytest.mark.parametrize("kind", ["Q5_K", 4, "bfloat16"])
def test_a_narrow_weight_may_have_one_column(kind, rng):
    (weight, values), x = stacked_weights(kind, rng, 1), rng.standard_normal((2, 3, 256), "float32")
    left, picks = gc.input("x", x.shape), gc.input("picks", (2,), "int64").set([3, 0])
    found = gc.compile([left @ weight[picks].mT, round_to_bytes(left) @ weight[:2].mT], "cpu")(x)
    assert max(map(gc.testing.nmse, [x @ values[[3, 0]].mT, rounded(x) @ values[:2].mT], found)) < 1e-11


@pytest.mark.parametrize(
    ("bits", "group", "width"), [(4, None, 96), (8, None, 96), (8, 64, 128), (4, None, 40)]
)
def test_quantize_rounds_activations_only_when_asked(bits, group, width, rng):
    x, layer = rng.standard_normal((5, width), "float32"), gc.nn.Linear(width, 20, bias=False)
    plain, asked = (
        gc.nn.quantize(copy.deepcopy(layer), bits, group_size=group, activation_bits=own) for own in (None, 8)
    )
    weights, padded = plain.weight.numpy().astype("float64"), np.pad(x, [(0, 0), (0, -width % 32)])
    for model, seen in ((plain, x), (pickle.loads(pickle.dumps(asked)), rounded(padded)[:, :width])):
        assert gc.testing.nmse(seen @ weights.T, gc.compile(model(gc.input("x", x.shape)), "cpu")(x)) < 1e-11
