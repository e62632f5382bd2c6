"""Masks as indices, against NumPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import graphc as gc

DATA = np.random.default_rng(0).standard_normal((3, 4, 5)).astype("float32")
ROWS, COLUMNS = np.array([True, False, True]), np.array([False, True, True, False])
# An index around a mask, the mask, and values that are the same for all of its places.
SELECTIONS = [
    ("mask", DATA < 0, 7),
    ("mask", np.zeros(DATA.shape, bool), [7]),
    ("mask", ROWS, DATA[0]),
    ("mask", DATA[..., 0] < 0, DATA[0, :1]),
    (":, mask", COLUMNS, DATA[:, :1]),
    ("..., mask", DATA[0] < 0, DATA[:, :1, 0]),
    ("1:, mask, ::2", COLUMNS, DATA[1:, :1, :3]),
    ("mask, 2", ROWS, DATA[0, 0]),
    ("1, None, mask", COLUMNS, DATA[0, 0]),
    ("0, :, mask", DATA[0, 0] < 0, DATA[0, :, 0]),
    (":, mask, -1", COLUMNS, DATA[:, :1, 0]),
]


def index(source, mask):
    return eval(f"np.s_[{source}]", {"np": np, "mask": mask})


@pytest.mark.parametrize("make", [np.array, np.ndarray.tolist, torch.tensor])
@pytest.mark.parametrize(("source", "mask", "values"), SELECTIONS)
def test_a_constant_mask_reads(source, mask, values, make):
    assert_array_equal(
        gc.tensor(DATA)[index(source, make(mask))].numpy(), DATA[index(source, mask)], strict=True
    )


@pytest.mark.parametrize("make", [np.array, gc.tensor])
@pytest.mark.parametrize(("source", "mask", "values"), SELECTIONS)
def test_any_mask_writes(source, mask, values, make):
    selection = gc.tensor(DATA).at[index(source, make(mask))]
    written, added = DATA.copy(), DATA.copy()
    written[index(source, mask)] = values
    added[index(source, mask)] += np.float32(values)
    assert_array_equal(gc.retrieve(selection.set(values), selection.add(values)), [written, added])


def test_a_constant_mask_takes_a_value_for_each_place_and_other_indices():
    x, expected = gc.tensor(DATA), DATA.copy()
    expected[ROWS, COLUMNS, [0, 4]] = [8, 9]
    assert_array_equal(x.at[ROWS, COLUMNS, [0, 4]].set([8, 9]).numpy(), expected)


def test_a_masked_write_serves_every_size_and_has_gradients(device):
    x, fill = gc.input("x", ("n",)), gc.Parameter(2.0)
    y = x.at[x < 0].set(fill)
    program = gc.compile([y, *gc.grad((y * y).sum(), [x, fill])], device)
    assert [found.tolist() for found in program(x=[-1, 3, -5])] == [[2, 3, 2], [0, 6, 0], 8]
    assert [found.tolist() for found in program(x=[])] == [[], [], 0]


def test_a_scalar_takes_its_own_mask():
    x = gc.tensor(-1.0)
    assert (x.at[x < 0].set(0).item(), x.at[x > 0].set(0).item()) == (0, -1)


def test_a_constant_mask_must_have_the_size_that_a_dynamic_axis_takes():
    x = gc.input("x", ("n",))
    program = gc.compile(x[ROWS])
    assert program(x=[1, 2, 3]).tolist() == [1, 3]
    with pytest.raises(gc.ShapeError, match=r"mask of shape \(3,\)"):
        program(x=[1, 2, 3, 4])
