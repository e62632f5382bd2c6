"""NumPy's functions on tensors: what they give, and when they warn of a gradient that they cut."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc

pytestmark = pytest.mark.filterwarnings("error")
DATA = np.float32([[1, -2, 3], [4, 0.5, -6]])
FOLDS = [np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.amax, np.amin, np.any, np.all, np.ptp]
FOLDS += [np.argmax, np.argmin, np.cumsum, np.median, np.average, np.nanmax, np.nanmean, np.linalg.norm]


@pytest.mark.parametrize("fold", FOLDS, ids=lambda fold: fold.__name__)
def test_a_reduction_gives_numpys_result(fold):
    for options in ({}, {"axis": 1}):
        found, expected = fold(gc.tensor(DATA) * 1, **options), fold(DATA, **options)
        assert type(found) is type(expected)
        assert_array_equal(found, expected, strict=True)


def test_shapes_need_no_values_and_swapping_axes_keeps_the_graph():
    x = gc.input("x", (2, 3))
    assert (np.shape(x), np.ndim(x), np.size(x)) == ((2, 3), 2, 6)
    p = gc.Parameter(DATA)
    for turned in (np.transpose(p), np.swapaxes(p, 0, 1), np.moveaxis(p, 0, 1)):
        assert_array_equal(gc.grad((turned * DATA.T).sum(), p).numpy(), DATA)


@pytest.mark.parametrize(
    "use",
    [
        lambda p: np.where(p > 0, p, 0),
        lambda p: np.concatenate([DATA, p * 2]),
        lambda p: np.stack(arrays=(p, p)),
        lambda p: np.clip(p, 0, 1),
        lambda p: np.mean(p.astype("float64")),
        lambda p: np.average(p, axis=0, weights=p[:, 0] ** 2),
        lambda p: np.linalg.norm(p, axis=1),
        lambda p: np.meshgrid(p[0], p[1])[0],
    ],
)
def test_cutting_a_gradient_gives_an_array_and_one_warning(use):
    with pytest.warns(UserWarning, match="cuts the gradient") as caught:
        found = use(gc.Parameter(DATA))
    assert [warning.filename for warning in caught] == [__file__]
    assert isinstance(found, np.ndarray | np.generic)
    assert_allclose(found, use(DATA), rtol=1e-6)


def test_nothing_warns_where_no_gradient_is_cut():
    p, frozen = gc.Parameter(DATA), gc.Parameter(DATA, requires_grad=False)
    assert_allclose(p, np.asarray(p))
    assert np.allclose(p, DATA)
    assert np.argmax(p) == 3
    assert not np.zeros_like(p).any()
    totals = [np.sum(x) for x in (p.detach(), frozen, gc.ones_like(p), (p > 0) * 1.0)]
    assert totals == [0.5, 0.5, 6, 4]


@pytest.mark.parametrize(
    "write",
    [lambda x: np.copyto(x, 0), lambda x: np.putmask(x, DATA > 0, 0), lambda x: np.sum(DATA[None], 0, out=x)],
)
def test_a_write_into_a_tensor_is_refused(write):
    with pytest.raises(ValueError, match="read-only"):
        write(gc.tensor(DATA))


def test_another_librarys_array_gets_its_turn():
    class Other:
        def __array_function__(self, function, types, arguments, options):
            return "theirs"

    assert np.concatenate([gc.tensor(DATA), Other()]) == "theirs"
