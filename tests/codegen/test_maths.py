"""The polynomials, against a wider type."""

import itertools
import math

import numpy as np
import pytest
import torch

import graphc as gc

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": lambda x: torch.erf(torch.from_numpy(x.astype(np.float64))).numpy(),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
FLOAT32 = np.finfo(np.float32)
SPECIAL = [
    0,
    FLOAT32.smallest_subnormal,
    FLOAT32.tiny,
    0.5,
    1,
    1.5,
    2,
    3,
    2**24 - 1,
    2**24,
    FLOAT32.max,
    np.inf,
]
SPECIAL = np.array([*SPECIAL, *np.negative(SPECIAL), np.nan], np.float32)


def ulps(found, exact):
    """Infinity stands one step beyond the largest float. A wrong NaN or sign is infinitely far off."""
    near, target = (np.clip(x.astype(np.float64), -(2.0**128), 2.0**128) for x in (found, exact))
    step = np.ldexp(1.0, np.clip(np.frexp(np.maximum(np.abs(target), 1e-60))[1], -125, 128) - 24)
    error = np.where(np.signbit(near) == np.signbit(target), np.abs(near - target) / step, np.inf)
    return np.where(np.isnan(target), np.where(np.isnan(near), 0, np.inf), np.nan_to_num(error, nan=np.inf))


def exactly(function, *arguments):
    with np.errstate(all="ignore"):
        return function(*(x.astype(np.float64) for x in arguments))


def compiled(name):
    return gc.compile(getattr(gc, name)(gc.input("x", ("n",))), "cpu")


def power(base, exponent):
    return gc.compile(gc.input("x", ("n",)) ** gc.input("y", ("n",)), "cpu")(x=base, y=exponent)


def any_bits(rng, count):
    return rng.integers(2**32, size=count, dtype=np.uint32).view(np.float32)


def around(centres, reach):
    """The floats within `reach` steps of each centre and of its negative."""
    bits = np.asarray(centres, np.float32).view(np.int32)[:, None] + np.arange(
        -reach, reach + 1, dtype=np.int32
    )
    return np.concatenate([bits.ravel().view(np.float32), -bits.ravel().view(np.float32)])


@pytest.fixture(scope="module")
def arguments():
    rng = np.random.default_rng(0)
    limits = [math.log(FLOAT32.max), -math.log(FLOAT32.tiny), 150 * math.log(2), 105, 20, 18, 10, 3.9375]
    return np.concatenate(
        [
            any_bits(rng, 2**20),
            *(rng.uniform(-reach, reach, 2**18).astype(np.float32) for reach in (0.5, 4, 110)),
            SPECIAL,
            around([*limits, 1, math.sqrt(2) - 1, 1 - math.sqrt(0.5)], 2000),
            around(2.0 ** np.arange(-149, 128, 0.5), 50),
            around(np.arange(1, 304) * math.log(2) / 2, 100),
            around(np.arange(1, 400_000) * math.pi / 2, 0),  # where sin and cos cancel most
        ]
    )


@pytest.mark.parametrize("name", EXACT)
def test_within_four_ulps_everywhere(name, arguments):
    error = ulps(compiled(name)(x=arguments), exactly(EXACT[name], arguments))
    assert error.max() <= 4, f"{name}({arguments[error.argmax()]!r})"


@pytest.mark.parametrize("name", EXACT)
def test_zeros_and_infinities_give_the_nearest_float(name):
    x = np.array([0, -0.0, np.inf, -np.inf], np.float32)
    assert ulps(compiled(name)(x=x), exactly(EXACT[name], x)).max() == 0


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_never_pass_one(name, arguments):
    assert np.nanmax(np.abs(compiled(name)(x=arguments))) == 1


@pytest.mark.parametrize("name", EXACT)
def test_a_value_has_the_same_bits_alone_and_among_any_neighbours(name, rng):
    x, program = rng.uniform(0, 10, 64).astype(np.float32), compiled(name)
    expected = program(x=x)
    among_extremes = np.stack([x, np.resize(np.float32([1e30, np.nan, -np.inf]), 64)], axis=1).ravel()
    np.testing.assert_array_equal(program(x=among_extremes)[::2], expected)
    scalar = gc.compile(getattr(gc, name)(gc.input("x", ())), "cpu")
    np.testing.assert_array_equal([scalar(x=value) for value in x], expected)


def test_pow_within_four_ulps_everywhere(rng):
    count = 2**19
    bases = [
        np.abs(any_bits(rng, count)),
        rng.uniform(0.5, 2, count),
        around([1], count // 4)[1 : count // 2 : 2],
    ]
    with np.errstate(all="ignore"):
        # Exponents that spread the results from underflow to overflow.
        pairs = [(x, rng.uniform(-105, 90, len(x)) / np.log(x.astype(np.float64))) for x in bases]
        pairs += [(any_bits(rng, count), any_bits(rng, count))]
        pairs += [(rng.uniform(-9, 9, count), rng.integers(-40, 40, count))]
        base, exponent = (np.concatenate(side).astype(np.float32) for side in zip(*pairs))
    error = ulps(power(base, exponent), exactly(np.power, base, exponent))
    assert error.max() <= 4, f"{base[error.argmax()]!r} ** {exponent[error.argmax()]!r}"


def test_pow_has_the_special_cases_of_c():
    base, exponent = np.array(list(itertools.product(SPECIAL, SPECIAL))).T
    error = ulps(power(base, exponent), exactly(np.power, base, exponent))
    assert error.max() <= 1, f"{base[error.argmax()]!r} ** {exponent[error.argmax()]!r}"


def test_whole_powers_that_fit_are_exact():
    cases = [(x, n, x**n) for x in range(-4096, 4097) for n in range(25) if abs(x**n) <= 2**24]
    cases += [(2, n, 2.0**n) for n in range(-149, 128)] + [(x * x, 0.5, x) for x in range(4097)]
    base, exponent, expected = np.array(cases, np.float32).T
    np.testing.assert_array_equal(power(base, exponent), expected)


FLOAT64 = np.finfo(np.float64)
SPECIAL_FLOAT64 = [0, FLOAT64.smallest_subnormal, FLOAT64.tiny, 0.5, 1, 2, 3, 2**53 - 1, FLOAT64.max, np.inf]
SPECIAL_FLOAT64 = np.array([*SPECIAL_FLOAT64, *np.negative(SPECIAL_FLOAT64), np.nan])


def assert_near_in_float64(function, exact, device, *arguments):
    found = gc.jit(function, device=device)(*arguments)
    with np.errstate(all="ignore"):
        expected = exact(*(x.astype(np.longdouble) for x in arguments)).astype(np.float64)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(found), ~is_number)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))
    assert np.abs(found[is_number].view(np.int64) - expected[is_number].view(np.int64)).max() <= 3


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("name", EXACT)
def test_float64_within_four_ulps_everywhere(name, device, rng):
    anywhere = rng.integers(2**64, size=2**16, dtype=np.uint64).view(np.float64)
    spread = [rng.uniform(-reach, reach, 2**16) for reach in (0.5, 4, 50, 750)]
    x = np.concatenate([anywhere, *spread, SPECIAL_FLOAT64, np.arange(1, 400_000, 7) * math.pi / 2])
    assert_near_in_float64(getattr(gc, name), EXACT[name], device, x)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_float64_pow_within_four_ulps_everywhere(device, rng):
    count = 2**16
    bases = [
        np.exp(rng.uniform(-740, 700, count)),
        rng.uniform(0.5, 2, count),
        1 + rng.normal(0, 1e-9, count),
    ]
    pairs = [(x, rng.uniform(-750, 715, count) / np.log(x)) for x in bases]
    pairs += [(rng.uniform(-9, 9, count), rng.integers(-40, 40, count))]
    pairs += [np.array(list(itertools.product(SPECIAL_FLOAT64, repeat=2))).T]
    assert_near_in_float64(pow, np.power, device, *map(np.concatenate, zip(*pairs)))


def test_whole_powers_that_fit_float64_are_exact():
    cases = [(x, n, x**n) for x in range(-4096, 4097) for n in range(54) if abs(x**n) <= 2**53]
    base, exponent, expected = np.array(cases + [(2, n, 2.0**n) for n in range(-1074, 1024)], np.float64).T
    np.testing.assert_array_equal(gc.jit(pow, device="cpu")(base, exponent), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_a_cast_to_integers_may_be_clamped_to_zero(dtype):
    whole = gc.input("x", ("n",)).astype(dtype)
    program = gc.compile([gc.minimum(whole & 0, whole), gc.minimum(whole, 0), whole.clip(0, 0)])
    assert not np.any(program(x=np.arange(70.0)))
