"""NumPy arithmetic that also tracks how far a correct device may be from each element.

A slack of 0 asks for the very value, NaN and infinity included. An infinite slack accepts anything: that
element went through a pole or an overflow that rounding decides. Nothing here imports graphc.
"""

import functools
import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Sums are blocked, so their error stops growing with their length.
LONGEST_BLOCK = 128


class Bounded(NamedTuple):
    value: np.ndarray
    slack: np.ndarray

    @property
    def dtype(self):
        return self.value.dtype

    @property
    def wide(self):
        return self.value.astype(np.float64)

    @property
    def magnitude(self):
        return np.where(np.isfinite(self.wide), np.abs(self.wide), 0)

    def moved(self, move):
        return Bounded(np.asarray(move(self.value)), np.asarray(move(self.slack)))


def exact(value):
    return Bounded(np.asarray(value), np.zeros(np.shape(value)))


def is_float(dtype):
    return dtype.kind == "f" or dtype == BFLOAT16


def working(dtype):
    return np.dtype("float32") if is_float(dtype) and dtype.itemsize == 2 else dtype


def rounded(ideal, slack, dtype):
    """`ideal`, known to within `slack`, as `dtype`. An inexact value may also have skipped the rounding."""
    ideal, info = np.asarray(ideal), ml_dtypes.finfo(dtype)
    slack = np.broadcast_to(np.where(np.isnan(slack), np.inf, slack), ideal.shape)
    size, largest = np.abs(ideal), float(info.max)
    floor = max(float(info.smallest_subnormal), float(np.finfo(working(dtype)).smallest_normal))
    total = np.where(slack > 0, slack + size * float(info.eps) + floor, 0)
    total = np.where(np.isinf(slack) | ((slack > 0) & (size + total > largest)), np.inf, total)
    surely_overflows = (size - slack > 2 * largest) & (dtype.itemsize > 2)
    total = np.where((~np.isfinite(ideal) | surely_overflows) & np.isfinite(slack), 0, total)
    return Bounded(ideal.astype(dtype), total)


def distance(a, b):
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def pointwise(function, *operands, ulps=0, slope=None, dtype=None):
    """For a function that is monotonic in each operand, or whose `slope` is bounded."""
    dtype = operands[0].dtype if dtype is None else dtype
    ideal = np.asarray(function(*(x.wide for x in operands)))
    if slope is None:
        corners = itertools.product(*((x.wide - x.slack, x.wide + x.slack) for x in operands))
        slack = functools.reduce(np.maximum, (distance(function(*corner), ideal) for corner in corners))
    else:
        slack = slope * operands[0].slack
    inexact = sum(x.slack for x in operands)
    # Rounding may hide a small slack from the corners, but not from the device.
    ulps = ulps + ((inexact > 0) & (ideal != 0))
    size = np.where(np.isfinite(ideal), np.abs(ideal), 0)
    slack = slack + ulps * size * float(np.finfo(working(dtype)).eps) + (ulps > 0) * 5e-324
    return rounded(ideal, np.where(np.isinf(inexact), np.inf, slack), dtype)


def unjudged_where(condition, x):
    return Bounded(x.value, np.where(condition, np.inf, x.slack))


def near_zero(x):
    """Where the sign of `x` is in doubt. Devices may also differ on the sign of a zero."""
    return np.abs(x.wide) <= x.slack


def cast(x, dtype):
    if is_float(x.dtype) and is_float(dtype):
        return x if dtype == x.dtype else rounded(x.wide, x.slack, dtype)
    if is_float(x.dtype) and dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = np.nan_to_num(x.wide).ravel().tolist()
        clamped = [min(max(int(number), info.min), info.max) for number in numbers]
        return exact(np.array(clamped, dtype).reshape(x.value.shape))
    return exact((x.value.astype(np.float32) if dtype == BFLOAT16 else x.value).astype(dtype))


def widened(x):
    return Bounded(x.value.astype(working(x.dtype)), x.slack)


def where(condition, x, y):
    return Bounded(np.where(condition, x.value, y.value), np.where(condition, x.slack, y.slack))


def divide(x, y):
    return unjudged_where(near_zero(y), pointwise(np.divide, x, y))


def _summed(ideal, slack, terms, count, dtype):
    """A sum is judged against the size of its `terms`, since it may cancel."""
    info = np.finfo(working(dtype))
    slack = slack + terms * (4 + min(count, LONGEST_BLOCK)) * float(info.eps)
    return rounded(ideal, np.where(terms > float(info.max) / 4, np.inf, slack), dtype)


def linear(function, *operands, count):
    """For a function that adds up to `count` elements into each result."""
    dtype = operands[0].dtype
    if not is_float(dtype):
        return exact(np.asarray(function(*(x.value for x in operands))).astype(dtype))
    ideal, slack, terms = (
        function(*(getattr(x, field) for x in operands)) for field in ("wide", "slack", "magnitude")
    )
    return _summed(ideal, slack, terms, count, dtype)


def bilinear(function, x, y, *, count):
    """For a function that adds up to `count` products of an element of `x` and one of `y`."""
    if not is_float(x.dtype):
        return exact(np.asarray(function(x.value, y.value)).astype(x.dtype))
    slack = function(x.magnitude + x.slack, y.slack) + function(x.slack, y.magnitude)
    result = _summed(function(x.wide, y.wide), slack, function(x.magnitude, y.magnitude), count, x.dtype)
    infinite = [np.isinf(side.wide) * 1.0 for side in (x, y)]
    doubtful = [(near_zero(side) & (side.slack > 0)) * 1.0 for side in (x, y)]
    return unjudged_where(function(infinite[0], doubtful[1]) + function(doubtful[0], infinite[1]) > 0, result)


def count_of(x, axes):
    return int(np.prod([x.value.shape[axis] for axis in axes]))


def total(x, axes, keepdims=True):
    return linear(lambda terms: terms.sum(axes, keepdims=keepdims), x, count=count_of(x, axes))


def mean(x, axes, keepdims=True):
    count = count_of(x, axes)
    return pointwise(lambda summed: summed / count, total(x, axes, keepdims), ulps=2)


def extreme(function, x, axes, keepdims=True):
    values = function(x.wide if is_float(x.dtype) else x.value, axes, keepdims=keepdims)
    return Bounded(np.asarray(values).astype(x.dtype), np.asarray(x.slack.max(axes, keepdims=keepdims)))


def product(x, axes, keepdims):
    def prod(factors):
        return np.prod(factors, axes, keepdims=keepdims)

    size, info = np.abs(x.wide), np.finfo(working(x.dtype))
    slack = prod(size + x.slack) * (1 + (2 + count_of(x, axes)) * float(info.eps)) - prod(size)
    # In another order a partial product might leave the range.
    risky = ~(prod(np.maximum(size, 1)) < 1e30) | (prod(np.where(size > 0, np.minimum(size, 1), 1)) < 1e-30)
    return rounded(prod(x.wide), np.where(risky, np.inf, slack), x.dtype)


def centred(x, axes):
    return pointwise(np.subtract, x, mean(x, axes), ulps=2)


def mean_square(x, axes, keepdims=True):
    return mean(pointwise(np.multiply, x, x, ulps=2), axes, keepdims)


def below_top(x, axes):
    return pointwise(np.subtract, x, extreme(np.max, x, axes), ulps=4) if x.value.size else x


def normalised(weights, axes):
    """The top's weight is 1, so however loose the bounds are, no total is less."""
    return pointwise(lambda own, whole: own / np.maximum(whole, 1), weights, total(weights, axes), ulps=4)


def softmax(x, axes):
    return normalised(pointwise(np.exp, below_top(x, axes), ulps=8), axes)


def log_softmax(x, axes):
    shifted = below_top(x, axes)
    normaliser = pointwise(np.log, total(pointwise(np.exp, shifted, ulps=8), axes), ulps=8)
    return pointwise(np.subtract, shifted, normaliser, ulps=2)


def matmul(x, y):
    return bilinear(np.matmul, x, y, count=x.value.shape[-1])


def mismatch(expected, found):
    """What is wrong with `found`, or None."""
    if (found.shape, found.dtype) != (expected.value.shape, expected.dtype):
        return f"expected {expected.dtype}{expected.value.shape}, found {found.dtype}{found.shape}"
    with np.errstate(all="ignore"):
        if is_float(found.dtype):
            wrong = distance(expected.wide, found.astype(np.float64)) > expected.slack
        else:
            wrong = expected.value != found
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of {wrong.size} elements of {found.dtype}{found.shape} are wrong; at {at}: "
        f"expected {expected.value[at]} +- {expected.slack[at]:.2g}, found {found[at]}"
    )
