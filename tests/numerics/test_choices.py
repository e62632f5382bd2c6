"""A choice between a value and a bound is not their minimum or maximum, though compilers take it for one."""

import numpy as np
import pytest

import graphc as gc


def choices(xp, a, b, c, d, e, f):
    above, below = xp.maximum(e, 3), xp.minimum(f, 3)
    return [
        xp.where(a < 0, a, 0.0),
        xp.where(b > -0.0, b, -0.0),
        xp.where(~(c < 0), 0.0, c),
        xp.where(d < 0, d, -0.0),
        xp.where(above > 3, above, 3),
        xp.where(below <= 3, below, 3),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_choice_keeps_the_sign_of_its_zero_and_drops_a_nan(device, dtype):
    x = np.array([-0.0, 0.0, -2, 3, np.nan], dtype)
    found = gc.compile(choices(gc, *(gc.input(name, ("n",), dtype) for name in "abcdef")), device)(*[x] * 6)
    assert str(found) == str(choices(np, *[x] * 6))


def test_a_nan_that_passed_a_maximum_is_cast_to_0(device):
    x, y = gc.input("x", ("n",)), gc.input("y", ("n",))
    casts = [gc.maximum(0.0, x).astype("uint8"), gc.maximum(0.0, y).astype("uint16")]
    np.testing.assert_equal(gc.compile(casts, device)(*[np.float32([np.nan, -1, 7])] * 2), [[0, 0, 7]] * 2)


def test_a_maximum_of_two_zeros_is_the_second(device):
    larger = gc.maximum(-0.0, gc.input("x", ("n",)).astype("float64"))
    assert str(gc.compile(larger, device)(np.float32([0.0, -0.0])).tolist()) == "[0.0, -0.0]"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_choice_that_is_always_nan_or_huge_rounds_to_itself(device, dtype):
    x = gc.input("x", ("n",), dtype)
    chosen = gc.minimum(np.nan, x), gc.where(x == 2.0**100, x, 2.0**100)
    rounded = [rounding(y) for y in chosen for rounding in (gc.floor, gc.ceil, gc.round)]
    found = gc.compile(rounded, device)(np.ones(1, dtype))
    np.testing.assert_equal(np.ravel(found), [np.nan] * 3 + [2.0**100] * 3)
