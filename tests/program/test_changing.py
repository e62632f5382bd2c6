"""A loop around a changing scalar or index compiles in at most two rounds, and gives what constants give."""

import numpy as np
import pytest

import graphc as gc
from graphc.program import implicit
from graphc.runtime.compilation import compiled


def layer(x, w):
    return gc.tanh(x @ w.T)


ROUNDS = {
    "a batch": lambda data, w, i: layer(data[i : i + 32], w).sum(),
    "a scalar": lambda data, w, i: data * (0.9**i / 3),
    "a scalar that is folded": lambda data, w, i: data * gc.sin(gc.full((), 0.37 * i + 0.1)),
    "a row from the end": lambda data, w, i: data[-1 - i] * 2,
    "two indices": lambda data, w, i: data[i // 3, i % 3],
    "a reversed slice": lambda data, w, i: data[i + 8 : i : -2],
    "a slice of a weight": lambda data, w, i: w @ data[i : i + 8],
    "a write": lambda data, w, i: data.at[i].add(w[0]),
    "a weight's gradient": lambda data, w, i: gc.grad(layer(data[i : i + 32], w).sum(), w),
    "a row's gradient": lambda data, w, i: gc.grad((w[i] ** 2).sum(), w),
    "the value of padding": lambda data, w, i: gc.pad(w, [(i, 7 - i), (0, 0)], constant_values=i + 0.5),
    "many rows": lambda data, w, i: sum(layer(data[i + step][None], w) for step in range(6)),
}


@pytest.fixture
def data(rng):
    return gc.tensor(rng.normal(size=(50, 8)), "float32")


@pytest.fixture
def w(rng):
    return gc.Parameter(rng.normal(size=(8, 8)).astype("float32"))


def compiling_rounds(values):
    """The values, and how many of them needed a compilation."""
    found, misses = [], [compiled.cache_info().misses]
    for value in values:
        found.append(value)
        misses.append(compiled.cache_info().misses)
    return found, np.count_nonzero(np.diff(misses))


@pytest.mark.parametrize("build", ROUNDS.values(), ids=ROUNDS)
def test_a_loop_compiles_in_at_most_two_rounds(device, build, data, w):
    found, rounds = compiling_rounds(build(data, w, i).numpy(device=device) for i in range(8))
    assert rounds <= 2
    for i in (7,) if device == "opencl" else (1, 7):
        assert found[i].tobytes() == gc.compile(build(data, w, i), device)().tobytes()


def test_a_changing_index_is_still_checked_against_a_dynamic_axis():
    x = gc.input("x", ("start0", 2))
    x.set(np.arange(10).reshape(5, 2))
    found, rounds = compiling_rounds(x[i].numpy().tolist() for i in range(5))
    assert found == np.arange(10).reshape(5, 2).tolist()
    assert rounds <= 2
    with pytest.raises(gc.IndexRangeError, match="5 is out of range"):
        x[5].numpy()


def test_each_tensor_keeps_its_own_index(data):
    rows = [data[i] + 1 for i in range(4)]
    for _ in range(2):
        np.testing.assert_array_equal([row.realize().numpy() for row in rows], data.numpy()[:4] + 1)


def test_a_changing_index_makes_no_copy_of_the_data(data):
    for i in range(3):
        batch = (data / 255)[i : i + 4]
        np.testing.assert_array_equal(batch.numpy(), data.numpy()[i : i + 4] / np.float32(255))
    assert implicit._kept[batch.node].starts
    assert not data.storage.contents.derived
