"""The functions that are formulas over the primitives, against SciPy over the whole range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import graphc as gc
from graphc.tensors import bessel, cumulative, error_functions, floats, gamma, logarithms, ranks, trigonometry

WIDE = np.concatenate([np.geomspace(1e-30, 1e30, 301), np.linspace(0.013, 30, 1500)])
EVERYWHERE = np.concatenate([WIDE, -WIDE, [0, -0.0, np.nan]])
UNIT = np.concatenate([EVERYWHERE / 30, 1 - np.geomspace(1e-16, 1, 100), [1, -1]])
MODERATE = EVERYWHERE[~(abs(EVERYWHERE) > 80)]
INFINITE = np.concatenate([EVERYWHERE, [np.inf, -np.inf]])


def cases(module, reference, names, points, floor=0.0):
    """Near the zeros of a function with a `floor`, its error is measured against that."""
    return {name: (getattr(module, name), getattr(reference, name), points, floor) for name in names.split()}


CASES = {
    **cases(trigonometry, np, "tan arctan sinh cosh arcsinh arccosh", INFINITE),
    **cases(trigonometry, np, "arcsin arccos arctanh", UNIT),
    **cases(error_functions, special, "erfc erfcx", INFINITE),
    **cases(error_functions, special, "erfinv ndtri", UNIT),
    **cases(error_functions, special, "log_ndtr", INFINITE, 1e-3),
    **cases(bessel, special, "j0 j1 y0 y1", MODERATE, 0.2),
    **cases(bessel, special, "i0 i1 k0 k1", MODERATE),
    **cases(bessel, special, "i0e i1e k0e k1e", EVERYWHERE),
    **cases(gamma, special, "digamma", EVERYWHERE, 1),
    "lgamma": (gamma.lgamma, special.gammaln, EVERYWHERE, 1),
    "trigamma": (lambda x: gamma.polygamma(1, x), lambda x: special.polygamma(1, x), MODERATE, 0),
    "zeta": (lambda x: gamma.zeta(2.5, x), lambda x: special.zeta(2.5, x), WIDE[WIDE < 1e8], 0),
    "airy_ai": (bessel.airy_ai, lambda x: special.airy(x)[0], MODERATE[~(abs(MODERATE) > 6)], 0.3),
}


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-6), ("float64", 2e-13)])
@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype, tolerance):
    function, reference, points, floor = CASES[name]
    with np.errstate(all="ignore"):
        x = points.astype(dtype)
        expected = reference(x.astype("float64")).astype(dtype)
    least = max(floor * tolerance, 100 * np.finfo(dtype).tiny)
    assert_allclose(function(gc.tensor(x)).numpy(), expected, tolerance, least)


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_the_slopes(name):
    function, reference, points, _ = CASES[name]
    at = np.array([0.1, 0.6, 0.93] if points is UNIT else [1.1, 2.7, 5.2, 9.4])
    x = gc.tensor(at)
    expected = (reference(at + 1e-6) - reference(at - 1e-6)) / 2e-6
    assert_allclose(gc.grad(function(x).sum(), x).numpy(device="reference"), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_of_two_floats_at_the_edges(dtype, device):
    limits = np.finfo(dtype)
    edges = np.array(
        [0, limits.smallest_subnormal, limits.tiny, 1, 3, 4, limits.max / 2, np.inf, np.nan], dtype
    )
    x, y = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    functions = [
        trigonometry.arctan2,
        trigonometry.hypot,
        logarithms.logaddexp,
        floats.nextafter,
        floats.copysign,
    ]
    results = gc.compile([*(f(x, y) for f in functions), *floats.frexp(x)], device=device)()
    with np.errstate(all="ignore"):
        for result, function in zip(results, [np.arctan2, np.hypot, np.logaddexp]):
            assert_allclose(result, function(x, y), 4 * limits.eps, limits.smallest_subnormal)
        for result, expected in zip(results[3:], [np.nextafter(x, y), np.copysign(x, y), *np.frexp(x)]):
            assert_array_equal(result, expected)


def test_running_folds_and_ranks_serve_every_size():
    x = gc.input("x", (2, "n"))
    found = ranks.searchsorted(gc.sort(x[0]), x[1], "right")
    program = gc.compile([cumulative.cumprod(x, 1), cumulative.cummax(x, 1)[0], ranks.median(x)[0], found])
    for size in (1, 2, 9, 64):
        value = np.random.default_rng(size).integers(-3, 4, (2, size)).astype("float32") / 2
        products, records, middles, places = program(x=value)
        assert_allclose(products, value.cumprod(1), 1e-6)
        assert_array_equal(records, np.maximum.accumulate(value, 1))
        assert_array_equal(middles, np.sort(value)[:, (size - 1) // 2])
        assert_array_equal(places, np.searchsorted(np.sort(value[0]), value[1], "right"))


def test_a_running_product_has_its_gradient_at_zeros():
    x = gc.tensor([2.0, 0.0, 3.0, 0.0])
    slopes = gc.grad(cumulative.cumprod(x, 0).sum(), x)
    assert slopes.tolist() == [1, 8, 0, 0]
    assert gc.grad(slopes[3], x).tolist() == [0, 6, 0, 0]
    assert gc.grad(slopes[1], x).tolist() == [4, 0, 2, 6]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_fold_is_one_kernel(device, axis, rng):
    x = gc.input("x", ("n", "m"))
    folds = [x.cumprod(axis), cumulative.cummax(x, axis)[0], cumulative.cummin(x, axis)[0]]
    program = gc.compile(folds, device)
    assert device == "reference" or program.stats.kernels == 3
    for shape in ((5, 0), (3, 9000), (4500, 19)):
        value = 1 + rng.standard_normal(shape, "float32") / 50
        value[2:3, -7:-6] = np.nan
        for found, ufunc in zip(program(value), (np.multiply, np.maximum, np.minimum)):
            assert_allclose(found, ufunc.accumulate(value.astype("float64"), axis), 1e-4)


def test_a_running_product_overflows_only_where_its_result_does():
    x = gc.tensor([2.0**-100, 2.0**100, 2.0**100, 2.0**-100])
    assert x.cumprod().tolist() == [2.0**-100, 1, 2.0**100, 1]
