import numpy as np
import pytest
import torch

import graphc as gc
from graphc.ir.graph import walk

SIZES = [{"n": 2, "q": 3, "k": 5}, {"n": 1, "q": 6, "k": 1}]
PADDING, PAIRS, PAIRS_BY_HEAD = ("n", "k"), ("q", "k"), (gc.dim("n") * 2, "q", "k")

# The layer's options, the shapes of query, key and value, and the masks.
CASES = {
    "tokens first": ({}, [("q", "n", 6), ("k", "n", 6), ("k", "n", 6)], {}),
    "bool masks": (
        {"batch_first": True, "bias": False},
        [("n", "q", 6), ("n", "k", 6), ("n", "k", 6)],
        {"key_padding_mask": (PADDING, "bool"), "attn_mask": (PAIRS, "bool")},
    ),
    "float masks": (
        {"kdim": 4, "vdim": 5},
        [("q", "n", 6), ("k", "n", 4), ("k", "n", 5)],
        {"key_padding_mask": (PADDING, "float32"), "attn_mask": (PAIRS_BY_HEAD, "float32")},
    ),
    "mixed masks and extra keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        [("q", "n", 6), ("k", "n", 6), ("k", "n", 6)],
        {"key_padding_mask": (PADDING, "bool"), "attn_mask": (PAIRS, "float32")},
    ),
    "no batch": (
        {"add_bias_kv": True},
        [("q", 6), ("k", 6), ("k", 6)],
        {"key_padding_mask": (("k",), "bool"), "attn_mask": ((2, "q", "k"), "bool")},
    ),
}


def sample(x, sizes, rng):
    known = {gc.dim(name): size for name, size in sizes.items()} | {gc.dim("n") * 2: sizes["n"] * 2}
    values = rng.standard_normal([known.get(size, size) for size in x.shape], np.float32)
    if x.dtype == gc.bool:
        values = values > 0
        values[..., 0] = False  # PyTorch gives NaN for a query without keys
    return values


def as_torch(values):
    return {name: torch.from_numpy(value) for name, value in values.items()}


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_output_and_weights_equal_pytorch(case, device, twins, rng):
    options, shapes, masks = CASES[case]
    ours, theirs = twins(lambda nn: nn.MultiheadAttention(6, 2, **options))
    inputs = {name: gc.input(name, shape) for name, shape in zip(("query", "key", "value"), shapes)}
    inputs |= {name: gc.input(name, *spec) for name, spec in masks.items()}
    averaged = case != "bool masks"
    program = gc.compile(ours(**inputs, average_attn_weights=averaged), device=device)
    for sizes in SIZES:
        values = {name: sample(x, sizes, rng) for name, x in inputs.items()}
        for expected, found in zip(
            theirs(**as_torch(values), average_attn_weights=averaged), program(values)
        ):
            assert gc.testing.nmse(expected.detach(), found) < 1e-10


@pytest.mark.parametrize("keys", [2, 4, 7])
def test_is_causal_needs_no_mask_and_lines_up_the_starts(keys, twins, rng):
    ours, theirs = twins(lambda nn: nn.MultiheadAttention(6, 2))
    query, memory = rng.standard_normal((4, 2, 6), np.float32), rng.standard_normal((keys, 2, 6), np.float32)
    mask = torch.ones(4, keys, dtype=bool).triu(1)
    results = gc.retrieve(*ours(query, memory, memory, is_causal=True), device="reference")
    for expected, found in zip(
        theirs(*map(torch.from_numpy, (query, memory, memory)), attn_mask=mask), results
    ):
        assert gc.testing.nmse(expected.detach(), found) < 1e-10


def test_self_attention_is_two_products_and_the_fused_op():
    x = gc.input("x", ("seq", "batch", 6))
    output, _ = gc.nn.MultiheadAttention(6, 2)(x, x, x)
    ops = [node.op.name for node in walk([output.node])]
    assert (ops.count("matmul"), ops.count("attention"), ops.count("softmax")) == (2, 1, 0)


@pytest.mark.parametrize("training", [False, True])
def test_a_query_without_keys_attends_to_nothing(training):
    layer, x = gc.nn.MultiheadAttention(6, 2, dropout=0.5).train(training), gc.ones((3, 6))
    output, weights = gc.retrieve(*layer(x, x, x, np.ones(3, bool)), device="reference")
    assert not output.any()
    assert not weights.any()


def test_training_drops_weights_and_uses_those_it_returns(rng):
    layer = gc.nn.MultiheadAttention(4, 1, dropout=0.5)
    x = rng.standard_normal((30, 4), np.float32)
    graphs = *layer(x, x, x), layer.eval()(x, x, x)[1]
    output, weights, undropped = gc.retrieve(*graphs, device="reference")
    assert (weights == 0).mean() == pytest.approx(0.5, abs=0.1)
    assert gc.testing.nmse(np.where(weights == 0, 0, 2 * undropped), weights) < 1e-10
    values = x @ layer.in_proj_weight.numpy()[8:].T
    assert gc.testing.nmse(weights @ values @ layer.out_proj.weight.numpy().T, output) < 1e-10


def test_mistakes_name_their_cause():
    layer, x = gc.nn.MultiheadAttention(6, 2), gc.ones((3, 2, 6))
    with pytest.raises(gc.DTypeError, match="key_padding_mask is int64"):
        layer(x, x, x, gc.ones((2, 3), "int64"))
    with pytest.raises(gc.ShapeError, match=r"key_padding_mask must be \(2, 3\), not \(3, 2\)"):
        layer(x, x, x, gc.ones((3, 2), "bool"))
    with pytest.raises(gc.ShapeError, match=r"attn_mask must be \(3, 3\) or \(4, 3, 3\)"):
        layer(x, x, x, attn_mask=gc.ones((2, 3, 3)))
    with pytest.raises(gc.ShapeError, match=r"\[tokens, batch, features\]"):
        layer(x, x[:, :1], x[:, :1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("norm_first", "device"), [(False, "reference"), (True, "reference"), (True, "cpu")])
def test_transformer_with_every_mask_equals_pytorch(norm_first, device, twins, rng):
    ours, theirs = twins(lambda nn: nn.Transformer(6, 2, 2, 2, 8, norm_first=norm_first))
    inputs = {
        name: gc.input(name, *spec)
        for name, spec in {
            "src": [("k", "n", 6)],
            "tgt": [("q", "n", 6)],
            "src_mask": [("k", "k")],
            "memory_mask": [PAIRS, "bool"],
            "src_key_padding_mask": [PADDING, "bool"],
            "tgt_key_padding_mask": [("n", "q"), "bool"],
            "memory_key_padding_mask": [PADDING, "bool"],
        }.items()
    }
    causal = ours.generate_square_subsequent_mask(gc.dim("q"))
    program = gc.compile(ours(**inputs, tgt_mask=causal, tgt_is_causal=norm_first), device=device)
    for sizes in SIZES:
        values = {name: sample(x, sizes, rng) for name, x in inputs.items()}
        expected = theirs(**as_torch(values), tgt_mask=theirs.generate_square_subsequent_mask(sizes["q"]))
        assert gc.testing.nmse(expected.detach(), program(values)) < 1e-9
