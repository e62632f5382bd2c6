"""A choice between a value and 0 is not their minimum or maximum, though compilers take it for one."""

import numpy as np
import pytest

import graphc as gc


def choices(xp, a, b, c, d):
    return [
        xp.where(a < 0, a, 0.0),
        xp.where(b > -0.0, b, -0.0),
        xp.where(~(c < 0), 0.0, c),
        xp.where(d < 0, d, -0.0),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_choice_keeps_the_sign_of_its_zero(device, dtype):
    x = np.array([-0.0, 0.0, -2, 3, np.nan], dtype)
    found = gc.compile(choices(gc, *(gc.input(name, ("n",), dtype) for name in "abcd")), device)(x, x, x, x)
    assert str(found) == str(choices(np, x, x, x, x))
