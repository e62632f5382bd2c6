import os
import signal
import sys
import threading
from collections import namedtuple
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.backends import checked, open_device
from graphc.backends.interface import Gain
from graphc.schedule.kernels import Product


def recurrent(weight, xs, reverse=False):
    def step(h, x):
        h = gc.tanh(h @ weight + x)
        return h, h * 2

    return gc.scan(step, gc.zeros(xs.shape[1:]), xs, reverse=reverse)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
def test_one_scan_runs_at_every_length(device, reverse, optimize, rng):
    w = rng.standard_normal((5, 5), "float32")
    program = gc.compile(recurrent(gc.tensor(w), gc.input("xs", ("t", "b", 5)), reverse), device, optimize)
    for length, batch in ((0, 2), (1, 1), (2, 3), (7, 3), (4, 0)):
        xs = rng.standard_normal((length, batch, 5), "float32")
        h, ys = np.zeros((batch, 5)), np.empty(xs.shape)
        for at in range(length)[:: -1 if reverse else 1]:
            h = np.tanh(h @ w + xs[at])
            ys[at] = h * 2
        for found, expected in zip(program(xs=xs), (h, ys), strict=True):
            assert_allclose(found, expected, atol=1e-4)
        assert program.stats.syncs == 1


def test_structures_are_kept_and_numbers_take_the_bodys_dtype(device):
    Pair = namedtuple("Pair", "low high")

    def step(carry, x):
        pair = Pair(carry["pair"].high, carry["pair"].low + carry["pair"].high)
        return {"total": carry["total"] + x["a"] * x["b"][0], "pair": pair}, [pair.low, None]

    xs = {"a": gc.tensor([0.5, 1.5, 2.5, 3.5]), "b": (gc.arange(4),)}
    carry, (lows, nothing) = gc.scan(step, {"pair": Pair(0, 1), "total": 0}, xs)
    found = gc.retrieve(carry["total"], carry["pair"].high, lows, device=device)
    assert [x.tolist() for x in found] == [17, 5, [1, 1, 2, 3]] and nothing is None


def test_a_length_alone_may_be_a_dim(device):
    program = gc.compile(gc.scan(lambda x, _: (x * 2, x), 1, length="n"), device)
    assert program.dims == ["n"] and [x.tolist() for x in program(n=4)] == [16, [1, 2, 4, 8]]


def collatz(start, **options):
    def step(state):
        n, count = state
        return gc.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return gc.while_loop(lambda state: state[0] != 1, step, (start, 0), **options)[1]


def test_loops_and_branches_nest(device):
    _, counts = gc.scan(lambda _, n: (None, collatz(n)), None, gc.input("starts", ("n",), "int64"))
    assert gc.compile(counts, device)(starts=[1, 6, 27, 2]).tolist() == [0, 8, 111, 1]
    assert collatz(gc.tensor(27), max_steps=10).numpy(device=device) == 10


def test_conjugate_gradients_converge(device, rng):
    root, rhs = rng.standard_normal((24, 24), "float32"), rng.standard_normal(24, "float32")
    a, b = gc.input("a", ("n", "n")), gc.input("b", ("n",))

    def step(state):
        x, r, p, rr = state
        size = rr / (p @ (a @ p))
        r = r - size * (a @ p)
        return x + size * p, r, r + (r @ r) / rr * p, r @ r

    program = gc.compile(gc.while_loop(lambda s: s[3] > 1e-10, step, (b * 0, b, b, b @ b))[0], device)
    matrix = root @ root.T + 24 * np.eye(24, dtype="float32")
    assert_allclose(program(a=matrix, b=rhs), np.linalg.solve(matrix, rhs), atol=1e-5)
    assert (program.stats.syncs == 1) == (device != "opencl")


def test_a_body_sees_writes_to_its_weights(device):
    weight = gc.Parameter(np.eye(32, dtype="float32"))
    program = gc.compile(
        gc.scan(lambda h, _: (h @ (weight * 2).T, None), gc.ones((2, 32)), length=3)[0], device
    )
    assert_array_equal(program(), 8)
    weight.set(np.eye(32, dtype="float32") * 2)
    assert_array_equal(program(), 64)


def test_a_loop_of_no_rounds_does_not_alias_state(device):
    a, b = gc.tensor([1.0, 2.0]), gc.tensor([3.0, 4.0])
    old, _ = gc.scan(lambda x, _: (x + 1, None), a, length="n")
    program = gc.compile(old[::-1], device, updates={a: b, b: old})
    assert program(n=0).tolist() == [2, 1] and b.numpy().tolist() == [1, 2]
    assert program(n=2).tolist() == [6, 5] and a.numpy().tolist() == [1, 2]


def test_each_round_draws_anew_and_all_devices_agree(device):
    def inner(total, _):
        return total, gc.random.uniform()

    _, draws = gc.scan(lambda _, __: (None, gc.scan(inner, 0, length=3)[1]), None, length=4)
    rounds = gc.while_loop(lambda s: s[1] < 0.99, lambda s: (s[0] + 1, gc.random.uniform()), (0, 0.0))
    found = []
    for name in (device, "reference"):
        gc.manual_seed(1)
        found.append(gc.retrieve(draws, *rounds, device=name))
    assert len(np.unique(found[0][0])) == 12 and found[0][1] > 1 and found[0][2] >= 0.99
    for ours, theirs in zip(*found):
        assert_array_equal(ours, theirs)


def test_a_layers_statistics_move_in_each_round(device, rng):
    looped, unrolled = gc.nn.BatchNorm1d(3), gc.nn.BatchNorm1d(3)
    xs = gc.tensor(rng.standard_normal((4, 6, 3), "float32"))
    found = gc.compile(gc.scan(lambda _, x: (None, looped(x)), None, xs)[1], device)()
    assert_allclose(found, [unrolled(xs[at]).numpy() for at in range(4)], atol=1e-5)
    assert_allclose(looped.running_mean.numpy(), unrolled.running_mean.numpy(), atol=1e-6)


def test_a_bad_index_in_a_round_is_an_error_and_leaves_state(device):
    table, calls = gc.tensor([1, 2, 7]), gc.tensor(0)
    endless = gc.while_loop(lambda at: at >= 0, lambda at: table[at], gc.input("at", (), "int64"))
    with pytest.raises(gc.IndexRangeError, match=r"index 7 is out of range.*test_loops.py"):
        gc.compile(endless, device, updates={calls: calls + 1})(at=0)
    _, rows = gc.scan(lambda _, at: (None, table[at]), None, gc.input("ids", ("n",), "int64"))
    program = gc.compile(rows, device, updates={calls: calls + 1})
    with pytest.raises(gc.IndexRangeError, match="index 3 is"):
        program(ids=[0, 3, 1, 9])
    assert program(ids=[2, 0]).tolist() == [7, 1] and calls.item() == 1


def test_ctrl_c_ends_an_endless_loop_and_leaves_state(device):
    total, step = gc.tensor(5), gc.input("step", (), "int64")
    end = gc.while_loop(lambda x: x < 10, lambda x: x + step, total)
    program = gc.compile(end, device, updates={total: end})
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        program(step=0)
    assert total.item() == 5 and program(step=2) == 11


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda x: gc.scan(lambda c, _: (c[:2], None), x, length=2),
            gc.ShapeError,
            r"comes out as float32\(2,\)",
        ),
        (lambda x: gc.while_loop(lambda c: c[0] < 1, lambda c: c > 0, x), gc.DTypeError, "comes out as bool"),
        (lambda x: gc.scan(lambda c, _: ((c, c), None), x, length=2), gc.UsageError, "a tuple of 2"),
        (lambda x: gc.scan(lambda c, _: c, x, length=2), gc.UsageError, "must return a pair"),
        (lambda x: gc.scan(x, lambda c, _: (c, None), x), gc.UsageError, "f must be a function"),
        (lambda x: gc.while_loop(x[0] < 1, abs, x), gc.UsageError, "cond_fun must be a function"),
        (lambda x: gc.cond(x[0] < 1, abs, -x, x), gc.UsageError, "false_fun must be a function"),
        (
            lambda x: gc.while_loop(gc.any, abs, x, max_steps=-1),
            gc.ShapeError,
            "max_steps cannot be negative",
        ),
        (lambda x: gc.scan(lambda c, _: (c, None), x), gc.UsageError, "xs or a length"),
        (lambda x: gc.scan(lambda c, _: (c, None), x, x, length=4), gc.ShapeError, "lengths differ"),
        (lambda x: gc.scan(lambda c, _: (c, None), x, x[0]), gc.ShapeError, "no axis"),
        (lambda x: gc.while_loop(lambda c: c < 1, lambda c: c, x), gc.ShapeError, "must be one value"),
        (lambda x: gc.scan(lambda c, r: (c if r > 0 else -c, None), x, x), gc.UsageError, "gc.cond"),
    ],
)
def test_mistakes_are_named_as_the_loop_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build(gc.tensor([1.0, 2.0, 3.0]))


def test_reports_show_the_steps(monkeypatch):
    last, _ = recurrent(gc.tensor(np.eye(4, dtype="float32")), gc.input("xs", ("t", 2, 4)))
    program, xs = gc.compile(last), np.ones((10, 2, 4), "float32")
    assert "for each of t rows: launches" in program.explain() and "test_loops.py:" in program.explain()
    assert "define" in program.explain(source=program.stats.kernels - 1)
    short, long = (sum(row.flops for row in program.profile(xs=xs[:count]).kernels) for count in (5, 10))
    assert long - short == 5 * (2 * 2 * 4 * 4 + 2 * 8) and program.peak_memory(t=10) >= 2 * xs[0].nbytes
    expected = program(xs=xs)
    monkeypatch.setattr(checked, "enabled", True)
    assert_array_equal(program(xs=xs), expected)


def test_work_that_no_round_changes_is_hoisted():
    x = gc.input("x", (8,))
    total, _ = gc.scan(lambda c, _: (c + gc.exp(x), None), x, length=3)
    for disable, is_before in (([], True), (["hoist_invariants"], False)):
        text = gc.compile(total, disable=disable).explain()
        assert (text.index("exp") < text.index("for each")) == is_before


def test_a_rule_cannot_give_every_round_one_draw():
    noisy = gc.rule("sin", name="noisy")(lambda x: x + gc.random.uniform())
    _, ys = gc.scan(lambda _, x: (None, gc.sin(x)), None, gc.input("xs", ("n",)))
    with pytest.raises(gc.UsageError, match="random draws"):
        gc.compile(ys, rules=[noisy])


def test_tuning_times_each_body_that_a_call_reaches_inside_the_whole_run(monkeypatch):
    def tune(device, plan, sizes, timer):
        numbers = [at for at, x in enumerate(plan.launches) if isinstance(x.kernel, Product)]
        if numbers:
            trial = Mock(wraps=device.build(plan))
            rounds.append(sum(timing.launch == numbers[0] for timing in timer(trial)))
            assert trial.at.called
            rows.append(sizes(plan.launches[numbers[0]].written[0].shape[0]))
        return [Gain(at, 1, 1, 1, None) for at in numbers]

    monkeypatch.setattr(type(open_device("cpu")), "tune", tune)
    x, weight, rounds, rows = gc.input("x", ("n", 32)), gc.tensor(np.eye(32, dtype="float32")), [], []

    def step(y, _):
        return gc.cond(y.sum() > 0, lambda: gc.tanh(y @ weight), lambda: gc.sin(y @ weight)), None

    program = gc.compile(gc.scan(step, x[x[:, 0] > 0], length=3)[0], "cpu")
    (gain,) = program.tune(x=np.arange(-2, 5)[:, None] * np.ones(32))
    assert (rounds, rows) == ([3], [4])
    assert "tanh" in program.to_networkx().nodes[gain.launch]["ops"]


def test_a_copy_has_the_line_of_its_loop():
    x, line = gc.input("x", (3,)), sys._getframe().f_lineno
    swapped = gc.scan(lambda pair, _: (pair[::-1], None), (x, x), length=3)[0]
    again = gc.scan(lambda pair, _: (pair[::-1], None), swapped, length=2)[0]
    launches = gc.compile(again, "reference").to_networkx().nodes.values()
    assert [launch["line"] for launch in launches] == [
        f"test_loops.py:{line + at}" for at in (1, 1, 2, 2, 2, 2)
    ]


def test_a_stack_beyond_memory_names_its_loop(device):
    program = gc.compile(gc.scan(lambda c, _: (c, c), 0.0, length="t"), device)
    with pytest.raises(gc.LimitError, match=rf"test_loops.py:{sys._getframe().f_lineno - 1}\)$"):
        program(t=10**14)
