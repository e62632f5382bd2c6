"""`Dim`, as a user meets it."""

import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc

n, m = gc.dim("n"), gc.dim("m")


def run(y, **dims):
    return y.numpy(device="reference", dims=dims)


def test_dims_with_one_name_are_one_dim():
    assert gc.input("x", ("n", 3)).shape == (n, 3)
    assert {n: 1}[gc.dim("n")] == 1
    assert n != m


def test_equality_compares_formulas():
    assert n * 2 == n + n == np.int64(2) * n
    assert n + 1 != n
    assert n != 3
    assert type(n - n) is int


def test_a_dim_survives_copying_and_pickling():
    size = (n + 1) // 2 * m
    assert pickle.loads(pickle.dumps(size)) == copy.deepcopy(size) == copy.copy(size) == size


def test_a_comparison_that_holds_at_every_size_is_answered():
    assert [n >= 0, n + 1 > n, n % 4 < 4, n // 2 <= n, n > -0.5, n % 4 < 3.5, bool(n + 1)] == [True] * 7
    assert [n < 0, n * 2 < n, n + 1 <= 0.5, n % 4 >= 3.5] == [False] * 4


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        range,
        bool,
        operator.index,
        lambda n: n < 5,
        lambda n: n >= m,
        lambda n: n > 0.5,
        lambda n: min(n, 9),
    ],
)
def test_an_answer_that_depends_on_the_size_is_refused(use):
    with pytest.raises(gc.ShapeError, match=r"'n\b.*program runs"):
        use(n)


def test_dims_work_in_shapes_slices_and_arange_and_as_scalars():
    y = gc.arange(n * m).reshape(n, m)[n // 2 :, : m % 3] / n + abs(m - n)
    assert_allclose(run(y, n=4, m=5), np.arange(20).reshape(4, 5)[2:, :2] / 4 + 1)


def test_the_minimum_or_maximum_of_dims_is_a_size():
    shorter = gc.minimum(n, 3)
    y = (
        gc.arange(10)[: shorter + 1].sum()
        + gc.ones((gc.maximum(n, m),), "int64").sum()
        + gc.arange(shorter).sum()
    )
    assert (run(y, n=2, m=7), run(y, n=9, m=7)) == (3 + 7 + 1, 6 + 9 + 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_arithmetic_on_a_dim_takes_the_tensors_dtype(dtype):
    x = gc.ones(1, dtype)
    for y in (x * n**-0.5, x / gc.sqrt(n), x * (1 / n * 2), x * (n * 0.125)):
        assert y.dtype == dtype
        assert run(y, n=4) == 0.5


def test_a_dim_that_does_not_fit_the_tensors_dtype_is_refused_before_launch():
    y = gc.zeros(1, "int8") + n
    assert run(y, n=127) == 127
    with pytest.raises(gc.DTypeError, match="n does not fit in int8"):
        run(y, n=128)


def test_slices_with_dim_bounds_clamp_as_numpys():
    x, past = gc.arange(n), gc.dim("past")
    slices = [lambda p: slice(p, p + 2), lambda p: slice(-p, None), lambda p: slice(p - 3, 1, -1)]
    slices += [lambda p: slice(None, p - 2, 2), lambda p: slice(None, None, -p - 1)]
    program = gc.compile([x[make(past)] for make in slices], "reference")
    for size, position in np.ndindex(6, 8):
        for make, found in zip(slices, program(n=size, past=position)):
            assert_array_equal(found, np.arange(size)[make(position)])


@pytest.mark.parametrize("build", [lambda step: gc.arange(5)[::step], lambda step: gc.arange(0, 5, step)])
def test_a_step_that_changes_its_sign_is_refused(build):
    assert run(build(n - 2), n=4).tolist() == [0, 2, 4]
    for size in (1, 2):
        with pytest.raises(gc.ShapeError, match="step"):
            run(build(n - 2), n=size)


def test_a_whole_slice_keeps_its_size():
    x = gc.input("x", (n - 2, 3))
    assert x[:, 0].shape == x[::-1, 0].shape == (n - 2,)


def test_sizes_that_may_be_equal_are_checked_before_launch():
    y = gc.arange(8)[:n] + gc.arange(n)
    assert run(y, n=8).tolist() == list(range(0, 16, 2))
    with pytest.raises(gc.ShapeError, match=r"add: .* n = 9 .*test_dims\.py"):
        run(y, n=9)


def test_sizes_that_cannot_be_equal_fail_at_once():
    with pytest.raises(gc.ShapeError, match=r"add: .*\(n,\) and \(n \+ 1,\)"):
        gc.zeros(n) + gc.zeros(n + 1)


def test_a_slice_of_one_element_broadcasts():
    x = gc.arange(n) + 1
    assert run(x - x[-1:], n=3).tolist() == [-2, -1, 0]
    assert run(x - x[:1], n=0).tolist() == []
    with pytest.raises(gc.ShapeError, match="add: shapes do not broadcast"):
        run(x[:1] + gc.ones(4), n=0)


def test_a_size_that_turns_out_negative_or_divides_by_zero_is_refused():
    with pytest.raises(gc.ShapeError, match="negative"):
        run(gc.zeros(n - 2), n=1)
    with pytest.raises(gc.ShapeError, match="divides by 0"):
        run(gc.zeros(n // m), n=1, m=0)
