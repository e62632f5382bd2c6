"""What the table of ops does not hold of NumPy's everyday functions: gradients, exact values and mistakes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc

ROWS = np.array([2, 0, 2, 2])
DIFFERENTIABLE = {
    "logarithms": lambda x: gc.log2(x) * gc.log10(x) + gc.exp2(x) + gc.logaddexp2(x, x[0]),
    "asarray": lambda x: gc.asarray([x, x * x]),
    "linspace": lambda x: gc.linspace(x[0], x[1], 5),
    "meshgrid": lambda x: gc.hypot(*gc.meshgrid(x[0], x[:, 1])),
    "roll and diff": lambda x: gc.diff(gc.roll(x, gc.tensor(3), 1), 2, prepend=x[0, 0]),
    "median": lambda x: gc.median(x, 0) + gc.median(x),
    "cumprod": lambda x: gc.cumprod(x),
    "bincount": lambda x: gc.bincount(ROWS, x[0])[[0, 2]],
    "multiply": lambda x: x.at[ROWS].multiply(x.T[:, :1] + 1),
    "max and min": lambda x: x.at[:, ROWS].max(x[::-1] * 1.1) + x.at[ROWS, ROWS].min(x[1] * 0.9),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_equal_finite_differences(name, rng):
    report = gc.testing.check_grad(DIFFERENTIABLE[name], [rng.uniform(0.5, 2, (3, 4))], device="reference")
    assert report.ok, report


def test_a_zero_factor_gets_the_product_of_the_others():
    x, factors = gc.tensor([2.0, 7]), gc.tensor([3.0, 0, 5])
    gradients = gc.grad(x.at[[0, 0, 0]].multiply(factors).sum(), [x, factors])
    assert [part.tolist() for part in gradients] == [[0, 1], [0, 30, 0]]


def test_folds_and_searches_take_dynamic_axes(rng):
    x, at = gc.input("x", ("n",)), gc.input("at", ("n",), "int64")
    outputs = [gc.cumprod(x), gc.searchsorted(gc.sort(x), x), gc.ones(3).at[at].multiply(x), gc.one_hot(at)]
    program = gc.compile(outputs, "reference")
    for size in (0, 1, 9):
        values, places, products = np.float32(rng.uniform(0.5, 2, size)), np.arange(size) % 3, np.ones(3)
        np.multiply.at(products, places, values)
        expected = [
            values.cumprod(),
            np.sort(values).searchsorted(values),
            products,
            np.eye(min(size, 3))[places],
        ]
        for found, wanted in zip(program(x=values, at=places), expected, strict=True):
            assert found.shape == wanted.shape
            assert_allclose(found, wanted, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_of_a_base_are_exact(dtype, device):
    twos, tens = np.arange(-120, 120), np.arange(-30, 31)
    outputs = [
        gc.log2(gc.tensor(2.0**twos, dtype)),
        gc.exp2(gc.tensor(twos, dtype)),
        gc.log10(gc.tensor(10.0**tens, dtype)),
        gc.log2(gc.tensor([0, -1, np.inf, np.nan], dtype)),
    ]
    expected = [twos, 2.0**twos, tens, [-np.inf, np.nan, np.inf, np.nan]]
    for found, wanted in zip(gc.retrieve(*outputs, device=device), expected, strict=True):
        assert_array_equal(found, wanted)


def test_other_names_are_the_same_functions():
    for name in ["asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "degrees", "radians"]:
        operands = [np.float32([1.5 if name == "acosh" else 0.5])] + [np.float32(2)] * (name == "atan2")
        assert_allclose(
            getattr(gc, name)(*operands).numpy(device="reference"), getattr(np, name)(*operands), 1e-6
        )


def test_linspace_ends_at_its_stop_and_tells_its_step():
    values, step = gc.linspace(0.1, gc.tensor(0.7), "n", retstep=True)
    program = gc.compile([values, step], "reference")
    assert program(n=42)[0][-1] == np.float32(0.7)
    assert program(n=4)[1] == pytest.approx(0.2)
    assert np.isnan(program(n=1)[1])
    assert gc.linspace(0, 1, 4, False, True)[1].item() == 0.25


def test_random_integers_and_orders_are_even_and_the_same_on_every_device(device):
    n = gc.dim("n")
    outputs = [
        gc.random.randint(-2, n - 7, (6000,)),
        gc.random.randint(256, size=6000, dtype="uint8"),
        gc.random.randint([0, 10], [[11], [12]], (500, 2, 2)),
        gc.random.permutation(n),
        gc.random.permutation(gc.arange(2 * n).reshape(n, 2)),
    ]
    runs = []
    for name in (device, "reference"):
        gc.manual_seed(0)
        runs.append(gc.compile(outputs, name)(n=11))
    for found, expected in zip(*runs):
        assert_array_equal(found, expected)
    dice, octets, bounded, order, rows = runs[0]
    assert_allclose(np.bincount(dice + 2), [1000] * 6, rtol=0.12)
    assert (octets.dtype, len(set(octets))) == ("uint8", 256)
    assert (bounded.min(0).tolist(), bounded.max(0).tolist()) == ([[0, 10], [0, 10]], [[10, 10], [11, 11]])
    assert sorted(order) == list(range(11)) != list(order)
    assert sorted(rows.tolist()) == np.arange(22).reshape(11, 2).tolist() != rows.tolist()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: gc.bincount([1, -1]), gc.IndexRangeError, "bincount: index -1"),
        (lambda: gc.bincount([1.0]), gc.DTypeError, "takes integers"),
        (lambda: gc.bincount([1, 2], [1.0]), gc.ShapeError, "the weights are"),
        (lambda: gc.one_hot([0, 3], 3), gc.IndexRangeError, "one_hot: index 3"),
        (lambda: gc.searchsorted(gc.ones((2, 2)), 1), gc.ShapeError, "a vector"),
        (lambda: gc.diff([1, 2], -1), gc.ShapeError, "at least 0"),
        (lambda: gc.roll(gc.ones((2, 2)), (1, 2, 3), (0, 1)), gc.ShapeError, "3 shifts for 2 axes"),
        (lambda: gc.linspace(0, 1, -1), gc.ShapeError, "negative size"),
        (lambda: gc.meshgrid([1], indexing="yx"), gc.UsageError, "'yx'"),
        (lambda: gc.ones(2).at[[2]].max(1), gc.IndexRangeError, "index 2"),
        (lambda: gc.random.randint(3, 3), gc.ShapeError, "below high"),
        (lambda: gc.random.randint(3, gc.tensor(3)), gc.IndexRangeError, "not below its high"),
        (lambda: gc.random.randint(257, dtype="uint8"), gc.DTypeError, "does not fit in uint8"),
        (lambda: gc.random.randint(2.5), gc.DTypeError, "must be integers"),
    ],
)
def test_mistakes_name_their_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake().numpy(device="reference")
