"""Elementwise steps. Each takes the builder and a value, and gives a new value or raises `Unfit`."""

import copy
import math
import operator

import numpy as np

from tests.property import bounded
from tests.property.bounded import exact, is_float, pointwise
from tests.property.builder import BOOL, DIMS, FLOAT32, FLOATS, INT64, INTEGERS, need, written

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


MONOTONIC = {
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "tanh": np.tanh,
    "erf": erf, "sigmoid": sigmoid,
}  # fmt: skip
GATES = {
    "silu({})": sigmoid,
    "gelu({})": lambda x: (1 + erf(x / math.sqrt(2))) / 2,
    "gelu({}, 'tanh')": lambda x: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq,
    "!=": operator.ne,
}  # fmt: skip


def converted(g, x, dtype):
    need(x.is_exact or is_float(dtype))
    if x.dtype == dtype:
        return x
    return g.step(f"{x}.astype('{dtype}')", lambda x: bounded.cast(x, dtype), x)


def floating(g, x):
    return x if is_float(x.dtype) else converted(g, x, FLOAT32)


def numeric(g, x):
    return converted(g, x, g.choice([FLOAT32, *INTEGERS])) if x.dtype == BOOL else x


def exactly(function):
    """For a function that rounds nothing."""

    def meaning(*operands):
        result = np.asarray(function(*(bounded.widened(x).value for x in operands)))
        return exact(result if result.dtype == BOOL else result.astype(operands[0].dtype))

    return meaning


def continuous(function, dtype):
    return (lambda *operands: pointwise(function, *operands)) if is_float(dtype) else exactly(function)


class Scalar:
    """A Python number or a dim, which takes the dtype of the tensor beside it."""

    def __init__(self, g, dtype):
        numbers = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 0.1, -3.0, 4] if is_float(dtype) else [0, 1, 2, 3, 7]
        self.name = str(g.choice([True, False] if dtype == BOOL else [*numbers, *numbers, *DIMS]))
        if dtype.kind in "iu" and max(g.at_each_size(self.name)) > np.iinfo(dtype).max:
            self.name = f"({self.name} % 128)"  # a dim that does not fit is an error
        self.runs = [exact(np.array(number).astype(dtype)) for number in g.at_each_size(self.name)]
        self.is_exact = True

    def unrounded(self, g):
        twin = copy.copy(self)
        twin.runs = [exact(np.float32(number)) for number in g.at_each_size(self.name)]
        return twin

    def __str__(self):
        return f"({self.name})" if self.name[0] == "-" else self.name


def partner(g, x):
    return Scalar(g, x.dtype) if g.chance(0.25) else g.operand(g.broadcasting_to(x.shape), x.dtype)


def pair(g, x):
    return g.sample([x, partner(g, x)], 2)


def binary(g, left, sign, right, meaning):
    """A number that scales a 16-bit float stays float32, and the result is rounded once."""
    source, (x, *others) = f"{left} {sign} {right}", [y for y in (left, right) if not isinstance(y, Scalar)]
    if others or sign not in ("*", "/", "//") or bounded.working(x.dtype) == x.dtype:
        return g.step(source, meaning, left, right)
    operands = [y.unrounded(g) if isinstance(y, Scalar) else y for y in (left, right)]
    return g.step(source, lambda *ys: bounded.cast(meaning(*map(bounded.widened, ys)), x.dtype), *operands)


def arithmetic(g, x):
    x = numeric(g, x)
    (left, right), sign = pair(g, x), g.choice("++-**")
    return binary(g, left, sign, right, continuous(OPERATORS[sign], x.dtype))


def outer(g, x):
    x = numeric(g, x)
    column, row = g.move(f"{x}[..., None]", x), g.operand([g.any_size()], x.dtype)
    sign = g.choice("+*")
    return g.step(f"{column} {sign} {row}", continuous(OPERATORS[sign], x.dtype), column, row)


def mixed_dtypes(g, x):
    need(is_float(x.dtype))
    y = g.operand(g.broadcasting_to(x.shape), g.any_dtype())
    common = x.dtype
    if is_float(y.dtype) and y.dtype != x.dtype:
        common = max(FLOAT32, x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
    return g.step(f"{x} + {y}", lambda *xs: pointwise(np.add, *(bounded.cast(x, common) for x in xs)), x, y)


def divide(g, x):
    left, right = pair(g, floating(g, x))
    return binary(g, left, "/", right, bounded.divide)


def floor_divide(g, x):
    x = numeric(g, x)
    (left, right), sign = pair(g, x), g.choice(["//", "%"])
    need(left.is_exact and right.is_exact)

    def of_floats(x, y):
        return bounded.unjudged_where(bounded.near_zero(y), pointwise(OPERATORS[sign], x, y, ulps=2))

    meaning = of_floats if is_float(x.dtype) else exactly(OPERATORS[sign])
    return binary(g, left, sign, right, meaning)


def power(g, x):
    x = numeric(g, x)
    exponent = g.choice([0, 1, 2, 3, 5, -1, -2, 1.5] if is_float(x.dtype) else [0, 1, 2, 3, 5])

    def of_floats(x):
        result = pointwise(lambda x: x**exponent, x, ulps=16)
        return bounded.unjudged_where(bounded.near_zero(x) & (exponent < 0), result)

    return g.step(f"{x} ** {exponent}", of_floats if is_float(x.dtype) else exactly(lambda x: x**exponent), x)


def bitwise(g, x):
    x = converted(g, x, g.choice(INTEGERS)) if is_float(x.dtype) else x
    if g.chance(0.2):
        return g.step(f"~{x}", exactly(np.invert), x)
    (left, right), sign = pair(g, x), g.choice(["&", "|", "^"] + ["<<", ">>"] * (x.dtype != BOOL))
    return g.step(f"{left} {sign} {right}", exactly(OPERATORS[sign]), left, right)


def compare(g, x):
    (left, right), sign = pair(g, x), g.choice(["<", "<=", ">", ">=", "==", "!="])
    need(left.is_exact and right.is_exact)
    return g.step(f"{left} {sign} {right}", exactly(OPERATORS[sign]), left, right)


def choose(g, x):
    condition = compare(g, x) if x.is_exact else g.operand(g.broadcasting_to(x.shape), BOOL)
    left, right = pair(g, x)
    source = f"gc.where({condition}, {left}, {right})"
    return g.step(source, lambda c, x, y: bounded.where(c.value, x, y), condition, left, right)


def extremes(g, x):
    (left, right), name = pair(g, x), g.choice(["maximum", "minimum"])
    return g.step(f"gc.{name}({left}, {right})", continuous(getattr(np, name), x.dtype), left, right)


def piecewise_linear(g, x):
    x = numeric(g, x)
    source, function = g.choice(
        [
            (f"-{x}", np.negative),
            (f"abs({x})", np.abs),
            (f"gc.relu({x})", lambda x: np.maximum(x, 0)),
            (f"gc.clip({x}, 0, 1)", lambda x: np.clip(x, 0, 1)),
        ]
    )
    return g.step(source, continuous(function, x.dtype), x)


def staircase(g, x):
    need(x.is_exact and is_float(x.dtype))
    name = g.choice(["floor", "ceil", "round", "sign", "isnan", "isinf"])
    return g.step(f"gc.{name}({x})", exactly(getattr(np, name)), x)


def smooth(g, x):
    x, name = floating(g, x), g.choice([*MONOTONIC, "sin", "cos", "rsqrt"])
    if name in ("log", "log1p", "sqrt", "rsqrt") and g.chance(0.85):
        x = g.step(f"abs({x})", continuous(np.abs, x.dtype), x)

    def meaning(x):
        if name == "rsqrt":
            return bounded.unjudged_where(
                bounded.near_zero(x), pointwise(lambda x: 1 / np.sqrt(x), x, ulps=8)
            )
        if name in MONOTONIC:
            return pointwise(MONOTONIC[name], x, ulps=8)
        return pointwise(getattr(np, name), x, ulps=8, slope=1)

    return g.step(f"gc.{name}({x})", meaning, x)


def gated(g, x):
    x, (source, gate) = floating(g, x), g.choice(list(GATES.items()))

    def meaning(x):
        # 1 + erf cancels for negative x, so the error is relative to x and not to the result.
        slack = 1.2 * x.slack + 16 * np.finfo(bounded.working(x.dtype)).eps * x.magnitude
        return bounded.rounded(x.wide * gate(x.wide), slack, x.dtype)

    return g.step("gc." + source.format(x), meaning, x)


def cast(g, x):
    return converted(g, x, g.any_dtype() if x.is_exact else g.choice(FLOATS))


def bitcast(g, x):
    # Only a leaf's NaNs and zeros have known bits.
    need(x.dtype != BOOL and (not is_float(x.dtype) or not x.operands))
    dtype = g.choice([dtype for dtype in INTEGERS if dtype.itemsize == x.dtype.itemsize])
    return g.step(f"{x}.bitcast('{dtype}')", lambda x: exact(x.value.view(dtype)), x)


def add_positions(g, x):
    need(x.ndim)
    x, axis = numeric(g, x), g.randrange(x.ndim)
    shape = written([x.shape[axis]] + [1] * (x.ndim - axis - 1))
    source = f"gc.arange({x.shape[axis]}).reshape({shape})"
    positions = g.add(source, [exact(array.astype(INT64)) for array in g.at_each_size(source)], [x])
    positions = converted(g, positions, x.dtype)
    return g.step(f"{x} + {positions}", continuous(np.add, x.dtype), x, positions)


STEPS = {
    arithmetic: 10, outer: 1, mixed_dtypes: 1, divide: 2, floor_divide: 1.5, power: 1, bitwise: 1.5,
    compare: 1, choose: 2, extremes: 1.5, piecewise_linear: 3, staircase: 1.5, smooth: 4, gated: 1.5, cast: 3,
    bitcast: 1, add_positions: 1,
}  # fmt: skip
