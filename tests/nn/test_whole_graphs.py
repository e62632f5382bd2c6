"""Small whole graphs: optimized against unoptimized against NumPy or PyTorch, each from one compile."""

import numpy as np
import pytest
import torch

import graphc as gc


def check(y, inputs, shapes, expected, device, rng, tolerance=1e-10):
    """The inputs are set only after the graph is built and compiled."""
    programs = [gc.compile(y, device=device, optimize=optimize) for optimize in (True, False)]
    compilations = [program.stats.compilations for program in programs]
    for sizes in shapes:
        values = [rng.standard_normal(shape, np.float32) for shape in sizes]
        for leaf, value in zip(inputs, values):
            leaf.set(value)
        optimized, unoptimized = (program() for program in programs)
        assert gc.testing.nmse(expected(*values), optimized) < tolerance
        assert gc.testing.nmse(expected(*values), unoptimized) < tolerance
        assert gc.testing.nmse(unoptimized, optimized) < tolerance
    assert [program.stats.compilations for program in programs] == compilations


def through(model):
    return lambda *values: model(*map(torch.from_numpy, values)).detach().numpy()


def test_rows_times_a_matrix(device, rng):
    x, w = gc.input("x", ("a", 3)), gc.input("w", (3, 3))
    check(x @ w, [x, w], [[(a, 3), (3, 3)] for a in (2, 0, 1, 7, 100)], np.matmul, device, rng)


def test_batches_of_rows_times_a_matrix(device, rng):
    x, w = gc.input("x", ("a", "b", 2)), rng.standard_normal((2, 4), np.float32)
    shapes = [[(a, b, 2)] for a, b in ((2, 3), (1, 1), (3, 0), (9, 17))]
    check(x @ gc.tensor(w), [x], shapes, lambda data: data @ w, device, rng)


@pytest.mark.parametrize(
    ("shape", "shapes"),
    [((3,), [(3,)]), (("batch", 3), [(1, 3), (2, 3), (0, 3), (50, 3)])],
    ids=["row", "batch"],
)
def test_two_linear_layers(shape, shapes, device, twins, rng):
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
    x = gc.input("x", shape)
    check(ours(x), [x], [[sizes] for sizes in shapes], through(theirs), device, rng)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_with_two_dynamic_lengths(device, twins, rng):
    ours, theirs = twins(lambda nn: nn.Transformer(3, 1, 1, 1, dim_feedforward=4))
    source, target = gc.input("source", ("d", 3)), gc.input("target", ("e", 3))
    shapes = [[(d, 3), (e, 3)] for d, e in ((2, 3), (1, 1), (40, 5), (3, 70))]
    check(ours(source, target), [source, target], shapes, through(theirs), device, rng, tolerance=1e-9)


def test_a_sentence_has_the_same_bits_alone_and_among_longer_ones(rng):
    gc.manual_seed(0)
    layer = gc.nn.TransformerEncoderLayer(48, 4, 80, activation="gelu", batch_first=True)
    embed, encode = gc.nn.Embedding(100, 48), gc.nn.TransformerEncoder(layer, 2).eval()
    ids = gc.input("ids", ("batch", "seq"), "int64")
    program = gc.compile(encode(embed(ids), src_key_padding_mask=ids == 0), device="cpu")
    for length in (1, 7, 37):
        lengths = rng.integers(length + 1, 150, 34)
        lengths[20] = length
        batch = rng.integers(1, 100, (34, lengths.max())) * (np.arange(lengths.max()) < lengths[:, None])
        alone = program(ids=batch[20:21, :length])[0]
        assert alone.tobytes() == program(ids=batch)[20, :length].tobytes()
