"""`jit` traces once for every size, and again only when it must."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import graphc as gc


def test_one_trace_serves_every_size(device, rng):
    calls = []

    @gc.jit(device=device)
    def layer(x, w, scale, rows):
        calls.append(x.shape)
        return gc.softmax(x @ w * scale)[:rows], x.shape[1]

    for m, k, n, scale, rows in [(2, 3, 4, 0.5, 1), (5, 1, 1, 2.0, 9), (0, 7, 2, -1.0, 0)]:
        x, w = rng.standard_normal((m, k), "float32"), rng.standard_normal((k, n), "float32")
        found, width = layer(x, w, scale, rows)
        np.testing.assert_allclose(found, torch.tensor(x @ w * scale).softmax(-1)[:rows], rtol=1e-5)
        assert (type(found), found.dtype, width) == (np.ndarray, np.float32, k)
    assert len(calls) == len(layer.programs) == 1
    assert layer.programs[0].dims == ["rows", "w.shape[1]", "x.shape[0]", "x.shape[1]"]


@pytest.mark.parametrize(
    ("function", "sizes", "traces"),
    [
        (lambda x: x * 2 if x.shape[0] > 4 else x + 100, [5, 9, 3, 4, 6], 2),
        (lambda x: x * 2 if x.shape[0] == 3 else x, [5, 9, 3, 4], 2),
        (lambda x: x * 2 if x.shape != (3,) else x, [3, 9, 4, 3], 2),
        (lambda x: x * 2 if x.shape[0] % 2 else x, [2, 4, 3, 5], 2),
        (lambda x: sum(x[at] for at in range(len(x))), [2, 3, 2], 2),
        (lambda x: x / math.sqrt(x.shape[0]), [2, 3], 2),
        (lambda x: x[: min(x.shape[0], 3)], [7, 8, 2, 1], 2),
        (lambda x: x.squeeze(), [2, 3, 1], 2),
        (lambda x: x + np.arange(3.0), [3, 1, 3], 2),
        (lambda x: x.reshape(-1, 2), [4, 6], 1),
        (lambda x: x[x > 1], [4, 6], 1),
    ],
)
def test_a_question_about_a_size_is_traced_again_only_for_a_new_answer(function, sizes, traces):
    jitted = gc.jit(function)
    for size in sizes:
        x = np.arange(1.0, size + 1)
        np.testing.assert_allclose(jitted(x), function(x), strict=True, rtol=1e-6)
    assert len(jitted.traces) == traces
    assert gc.dim("n") != 3 and "__eq__" not in vars(gc.Dim)


def test_it_says_why_it_traced_again():
    jitted = gc.jit(lambda x, y, how="add", *, twice=False: (x + y if how == "add" else x * y) * (1 + twice))
    one, three = np.ones(1), np.ones(3)
    for x, y, how in [
        (three, three, "add"),
        (one, one, "add"),
        (three, one, "add"),
        (three[None], three, "add"),
    ]:
        assert jitted(x, y, how).shape == (x + y).shape
    (
        jitted(three, three.astype("int8"), "add"),
        jitted(three, three, "times"),
        jitted(three, three, twice=True),
    )
    assert jitted.traces == [
        "the first call",
        "x.shape[0] = 3, y.shape[0] = 1, but an earlier trace needs y.shape[0] == x.shape[0] (add)",
        "x is float64 of rank 2, and was float64 of rank 1",
        "y is int8 of rank 1, and was float64 of rank 1",
        "how is 'times', and was 'add'",
        "the arguments have another structure, or a module other settings",
    ]


def test_an_op_that_needs_fixed_sizes_gets_them():
    x = np.array([[1, 2], [1, 2], [0, 5]])
    assert gc.jit(lambda x: gc.unique(x, axis=0))(x).tolist() == [[0, 5], [1, 2]]
    assert [part.shape for part in gc.jit(lambda x: x.chunk(2))(x)] == [(2, 2), (1, 2)]


def test_static_arguments_go_by_position_or_name():
    jitted = gc.jit(lambda x, axes, power: (x**power).sum(axes), static_argnums=1, static_argnames="power")
    x = np.full((2, 3), 2)
    assert jitted(x, (0,), 2).tolist() == jitted(x, axes=(0,), power=2).tolist() == [8, 8, 8]
    assert jitted(x, (0,), 2.0).dtype == np.float32
    with pytest.raises(gc.UsageError, match="must be hashable"):
        jitted(x, [0], 2)
    with pytest.raises(gc.UsageError, match="no argument 'pwer'"):
        gc.jit(lambda power: power, static_argnames="pwer")


def test_numbers_take_the_arrays_dtype_and_may_be_negative():
    jitted = gc.jit(lambda x, a, b: x * a + b)
    assert jitted(np.ones(1, "float16"), 0.5, -3).dtype == np.float16
    assert [jitted(np.ones(()), 0.1, b).item() for b in (-3, 4)] == [0.1 - 3, 4.1]
    assert gc.jit(lambda n: gc.scan(lambda c, _: (c * 2, None), 1, length=n)[0])(10) == 1024


def test_a_mistake_is_reported_with_the_real_sizes():
    jitted = gc.jit(lambda x, y: x @ y)
    jitted(np.ones((2, 3)), np.ones((3, 2)))
    with pytest.raises(gc.ShapeError, match=r"inner sizes differ: .*3\) @ \(4"):
        jitted(np.ones((2, 3)), np.ones((4, 2)))
    with pytest.raises(gc.UsageError, match=r"gc\.cond"):
        gc.jit(lambda x: x if x.sum() > 0 else -x)(np.ones(2))
    with pytest.raises(gc.DTypeError, match="jit: x"):
        jitted(np.array(["a"]), np.ones(1))


def test_methods_other_libraries_arrays_and_live_parameters():
    class Scaler:
        def __init__(self):
            self.gain = gc.Parameter(2.0)

        @gc.jit
        def scaled(self, x):
            return x * self.gain

    scaler = Scaler()
    assert scaler.scaled(torch.ones(2)).tolist() == [2, 2]
    scaler.gain.set(3)
    assert scaler.scaled(np.ones(6, "float32")[::2]).tolist() == [3, 3, 3]
    assert isinstance(scaler.scaled(gc.ones(2)), gc.Tensor)
    assert len(Scaler.scaled.traces) == 1


def test_threads_share_one_function():
    jitted = gc.jit(lambda x: x.sum() * (2 if x.shape[0] == 3 else 1))
    sizes = [1, 2, 3, 4] * 20
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: jitted(np.ones(n)), sizes)) == [1, 2, 6, 4] * 20
    assert len(jitted.traces) == 2


def test_a_call_that_follows_many_alike_may_differ_in_any_way():
    scale = gc.Parameter(2.0)
    function, x = gc.jit(lambda a, b=1: {"y": a * scale + b}), np.arange(4, dtype="float32")

    def settle():
        for _ in range(5):
            assert function(x, x)["y"].tolist() == (x * (scale.item() + 1)).tolist()

    for a, b in [(x[:3], x[:3]), (x[::-1], x), (x.astype("float64"), x), (x, 0.5), (x, x[:1])]:
        settle()
        assert function(a, b)["y"].tolist() == (a * 2 + b).tolist()
    settle()
    assert function(x)["y"].tolist() == [1, 3, 5, 7]
    settle()
    assert isinstance(function(gc.tensor(x), x)["y"], gc.Tensor)
    settle()
    scale.set(5.0)
    settle()
