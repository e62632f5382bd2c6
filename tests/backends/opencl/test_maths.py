"""The functions that divide with the hardware's rough reciprocal, across the whole float32 range."""

import numpy as np
import pytest
import torch

import graphc as gc


@pytest.mark.parametrize("name", ["erf", "tanh", "sigmoid"])
def test_within_four_units_in_the_last_place_and_never_beyond_one(name):
    spread = np.arange(0, 2**32, 4099).astype("uint32").view("float32")
    x = np.concatenate([spread[~np.isnan(spread)], np.float32([0, -0.0, np.inf, -np.inf, np.nan])])
    found = getattr(gc, name)(gc.tensor(x)).numpy(device="opencl")
    exact = getattr(torch, name)(torch.from_numpy(x).double()).numpy()
    error = np.abs(found - exact) / np.spacing(np.abs(exact).astype("float32"))
    assert error[:-1].max() <= 4
    assert np.abs(found[:-1]).max() == 1
    np.testing.assert_array_equal(found[-5:], exact[-5:])
    np.testing.assert_array_equal(np.signbit(found[:-1]), np.signbit(exact[:-1]))
