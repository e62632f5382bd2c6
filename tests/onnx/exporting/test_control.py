"""Loops, branches and sizes from data stay what they are, and checks still end a run."""

from functools import partial

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import graphc as gc
from graphc import nn
from graphc.tensors.indexing import embedding
from tests.onnx.exporting.round_trip import Exported


@pytest.fixture
def sequences(rng):
    return [
        {"xs": rng.standard_normal((time, n, 4), "float32")} for time, n in ((5, 2), (1, 3), (0, 2), (40, 1))
    ]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_and_its_gradient_are_loops_for_every_length(reverse, sequences, rng):
    xs, weight = gc.input("xs", ("time", "n", 4)), gc.Parameter(rng.standard_normal((4, 4), "float32") / 3)

    def step(state, x):
        state = gc.tanh(state @ weight + x)
        return state, (state, state.sum(), x)

    last, stacks = gc.scan(step, gc.zeros(xs.shape[1:]), xs, reverse=reverse)
    assert Exported([last, stacks]).agrees(*sequences).ops["Loop"] == 1
    Exported(gc.grad(last.sum() + (stacks[1] ** 2).sum(), [weight, xs])).agrees(*sequences, nmse=1e-9)


def test_an_lstm(sequences):
    outputs = nn.LSTM(4, 3, num_layers=2, bidirectional=True)(gc.input("xs", ("time", "n", 4)))
    Exported(outputs).agrees(*(feed for feed in sequences if feed["xs"].size))


def test_a_while_loop_runs_as_long_as_the_data_say():
    a = gc.input("a", ())
    newton = lambda x: abs(x * x - a) > 1e-5 * a, lambda x: (x + a / x) / 2, a
    bounded = gc.while_loop(*newton, max_steps=4)
    outputs = [gc.while_loop(*newton), bounded, gc.grad(bounded, a)]
    Exported(outputs).agrees(*({"a": np.float32(value)} for value in (1, 2, 1e6)), nmse=1e-9)


def test_loops_and_branches_nest(sequences):
    xs = gc.input("xs", ("time", "n", 4))

    def running_sums(x):
        return gc.cond(x.max() > 1, lambda: x, lambda: gc.scan(lambda c, row: (c + row, c), x[0], x)[1])

    def step(total, x):
        halved = partial(gc.while_loop, lambda y: abs(y).sum() > 1, lambda y: y / 2)
        y = gc.cond(x.sum() > 0, halved, running_sums, x)
        return total + y[y > 0].sum(), y

    ops = Exported(gc.scan(step, 0.0, xs)).agrees(*sequences).ops
    assert (ops["Loop"], ops["If"]) == (3, 2)


def test_sizes_from_data():
    x, k = gc.input("x", ("n",)), gc.input("k", (), "int64")
    kept = x[x > 0]
    outputs = [kept, gc.grad((kept**2).sum(), x), gc.nonzero(x), gc.unique(x, return_counts=True), x[k:]]
    outputs += [gc.arange(k), gc.repeat(x, k), gc.scan(lambda c, _: (c * 2, c), x, length=k)]
    feeds = [([3, -1, 3, 0, 2], 2), ([-1], 0), ([], 3)]
    Exported(outputs).agrees(*({"x": np.array(x, "float32"), "k": np.int64(k)} for x, k in feeds))


def in_a_loop(x, ids):
    return gc.scan(lambda total, at: (total + x[at], None), 0.0, ids)[0]


def in_an_endless_loop(x, ids):
    return gc.while_loop(lambda at: x[at] < ids.sum(), lambda at: at + 1, ids[0])


X = np.arange(6, dtype="float32")
FAILURES = {
    "a negative token id": (lambda x, ids: embedding(ids, x), [5], [-1], "embedding"),
    "an index": (lambda x, ids: x[ids], [-6, 5], [6], "out of data bounds"),
    "one of two indices": (lambda x, ids: x.reshape(-1, 2)[0, ids], [1], [2], "out of data bounds"),
    "a pair of indices": (lambda x, ids: x.reshape(-1, 2)[ids * 0, ids], [1], [2], "outside a size of 2"),
    "a scatter": (lambda x, ids: x.at[ids].add(1), [-6, 5], [-7], "outside a size|out of data bounds"),
    "a label": (
        lambda x, ids: nn.cross_entropy(x[None], ids[:1]),
        [5],
        [6],
        "outside a size|out of data bounds",
    ),
    "an index in a loop": (in_a_loop, [1, 2], [1, 9, 2], "out of data bounds"),
    "an index that ends a loop": (in_an_endless_loop, [0, 3], [0, 9], "out of data bounds"),
    "sizes that would broadcast": (lambda x, ids: x + ids, [1] * 6, [1], "add: "),
    "an empty maximum": (lambda x, ids: ids.max() + x, [1], [], "max: axis 0 of .* is empty"),
    "a negative size": (lambda x, ids: gc.repeat(x, ids[0]), [1], [-1], "negative|must be >= 0"),
    "a taken branch": (lambda x, ids: gc.cond(ids[0] > 0, lambda: (x + ids).sum(), x.sum), [0], [1], "add: "),
}


@pytest.mark.parametrize("optimized", ["plain", "optimized"])
@pytest.mark.parametrize("name", FAILURES)
def test_what_graphc_refuses_in_a_call_fails_in_onnxruntime(name, optimized):
    function, good, bad, message = FAILURES[name]
    output = function(gc.input("x", ("n",)), gc.input("ids", ("m",), "int64"))
    good, bad = ({"x": X, "ids": np.array(ids, "int64")} for ids in (good, bad))
    with pytest.raises((gc.ShapeError, gc.IndexRangeError)):
        gc.compile(output, "reference")(bad)
    results = Exported(output).agrees(good).runner(optimized)
    with pytest.raises((Fail, InvalidArgument), match=message):
        results(bad)


def test_two_axes_with_one_name_must_agree():
    results = Exported(gc.input("x", ("n",)) + gc.input("y", ("n",))).runner("optimized")
    with pytest.raises(InvalidArgument, match=r"input 'y' must have shape \(n,\)"):
        results({"x": X, "y": X[:1]})
