"""Programs that write leaves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc


@pytest.mark.parametrize("optimize", [True, False])
def test_leaves_are_overwritten_together_from_the_old_values(device, optimize):
    a, b = gc.tensor(0), gc.tensor(1)
    fibonacci = gc.compile(a, device, optimize, updates={a: b, b: a + b})
    assert [fibonacci() for _ in range(8)] == [0, 1, 1, 2, 3, 5, 8, 13]


def test_every_program_sees_the_latest_write(device):
    weight = gc.tensor(np.eye(8, dtype="float32"))
    read = gc.compile(gc.input("x", ("rows", 8)) @ weight, "cpu")
    double = gc.compile((), device, updates={weight: weight * 2})
    x, before = np.ones((3, 8)), weight.realize()
    assert_array_equal(read(x=x), x)
    double()
    assert_array_equal(read(x=x), 2 * x)
    weight.set(5 * np.eye(8))
    double()
    assert_array_equal(read(x=x), 10 * x)
    assert_array_equal(before.numpy(), np.eye(8))


def test_an_update_leaves_the_callers_array_alone(device):
    x, given = gc.input("x", (3,)), np.ones(3, "float32")
    gc.compile((), device, updates={x: x + 1})(x=given)
    assert_array_equal(given, [1, 1, 1])
    assert_array_equal(x.numpy(), [2, 2, 2])


def test_decoding_with_a_cache_equals_causal_attention(device, rng):
    cache = gc.tensor(np.zeros((1, 2, 4096, 8), "float32"))
    new, past = gc.input("new", (1, 2, "n", 8)), gc.dim("past")
    end = past + new.shape[2]
    written = cache.at[:, :, past:end].set(new)
    seen = written[:, :, :end]
    step = gc.compile(gc.attention(new, seen, seen, causal=True), device, updates={cache: written})

    tokens = rng.normal(size=(1, 2, 9, 8)).astype("float32")
    found = [step(new=tokens[:, :, a:b], past=a) for a, b in ((0, 5), (5, 6), (6, 6), (6, 9))]
    weights = np.tril(np.exp(tokens @ tokens.mT / np.sqrt(8)))
    assert_allclose(np.concatenate(found, 2), weights / weights.sum(-1, keepdims=True) @ tokens, atol=1e-5)

    with pytest.raises(gc.ShapeError):
        step(new=tokens, past=4090)
    assert_array_equal(cache.numpy(), np.pad(tokens, [(0, 0), (0, 0), (0, 4096 - 9), (0, 0)]))
    if device != "reference":
        assert step.peak_memory(n=1, past=9) < cache.numpy().nbytes / 10, "the cache is written in place"


def test_bad_updates_are_refused():
    state = gc.tensor([1.0, 2.0])
    with pytest.raises(gc.UsageError, match="only a leaf"):
        gc.compile((), updates={state + 1: state})
    with pytest.raises(gc.ShapeError, match=r"shape \(2,\) cannot take a value of shape \(3,\)"):
        gc.compile((), updates={state: gc.zeros(3)})
    with pytest.raises(gc.DTypeError, match="float32 leaf cannot take"):
        gc.compile((), updates={state: state.astype("float64")})


def test_an_input_without_a_value_can_be_overwritten(device):
    x = gc.input("x", (4,))
    gc.compile((), device, updates={x: 1.0})()
    assert x.tolist() == [1, 1, 1, 1]


def test_every_reader_sees_each_update_in_place(device):
    weight, x = gc.tensor(np.zeros((2, 2), "float32")), gc.input("x", (2, 2)).set(np.eye(2))
    step = gc.compile((), device, updates={weight: weight + 1})
    readers = [gc.compile(x @ (weight * 2)), gc.compile(x @ (weight * 2), device)]
    for steps, total in ((1, 1), (3, 4), (1, 5)):
        for _ in range(steps):
            step()
        assert [reader()[0, 0] for reader in readers] == [2 * total] * 2
        assert weight.tolist()[0][0] == total
