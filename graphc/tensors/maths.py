"""Elementwise functions, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from graphc.errors import DTypeError
from graphc.ir import checks, dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType, DTypeLike, as_dtype
from graphc.ir.forms import OF_X, Saved, Signature
from graphc.ir.gradients import Gradients, to_none, widened
from graphc.ir.sources import CONSTANT, value_of
from graphc.symbolic import Dim
from graphc.tensors import core
from graphc.tensors.operands import (
    Operand,
    apply,
    as_float,
    as_int,
    as_tensor,
    broadcast,
    built,
    cast,
    composite,
    derived,
    distinct,
    is_scalar,
    promoted,
    scalar,
    widen,
)

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor

_SCALING = (ew.MULTIPLY, ew.DIVIDE, ew.FLOOR_DIVIDE)
_SHIFTING = (ew.ADD, ew.SUBTRACT)
_ARITHMETIC = (*_SCALING, *_SHIFTING, ew.POW, ew.REMAINDER)


def _of_floats(op: ew.Elementwise, summary: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return derived(apply(op, as_float(x, op.name)), x)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"{summary} Integers give float32."
    return function


def _unrounded(op: ew.Elementwise, given: Operand, rounded: Tensor) -> Tensor:
    """The operand `given` in float32, if it is a number that must not be `rounded` to 16 bits.

    As in PyTorch, a factor or a divisor keeps its digits. Any other number keeps at least its range.
    """
    if isinstance(given, Dim | core.Tensor):
        number = as_tensor(given, op.name)
        is_count = not number.shape and dtypes.is_integer(number.dtype)
        if not (is_count or isinstance(number, core.DimScalar)) or dtypes.holds(rounded.dtype, number.dtype):
            return rounded
        exact = cast(number, dtypes.float32)
        return exact if op in _SCALING else where(isinf(rounded), exact, widen(rounded))
    if not is_scalar(given):
        return rounded
    exact, kept = scalar(given, dtypes.float32, op.name), value_of(rounded.node)
    is_out_of_range = math.isinf(kept) or (kept == 0 and op not in _SHIFTING)
    return exact if (op in _SCALING or is_out_of_range) and kept != value_of(exact.node) else rounded


def _arithmetic_on_halves(op: ew.Elementwise, given: Sequence[Operand], rounded: Sequence[Tensor]) -> Tensor:
    operands = [_unrounded(op, *pair) for pair in zip(given, rounded)]
    if any(operand.dtype == dtypes.float32 for operand in operands):
        operands = list(map(widen, operands))
    return cast(apply(op, *broadcast(op.name, *operands)), rounded[0].dtype)


@lru_cache(maxsize=256)
def _bits_of(number: float, dtype: DType, op: str) -> int:
    """Not for 0.0, which equals -0.0."""
    return int(scalar(number, dtype, op).node["bits"])


def _of_two(
    op: ew.Elementwise, summary: str, on_bool: ew.Elementwise | None = None
) -> Callable[[Operand, Operand], Tensor]:
    def function(x: Operand, y: Operand) -> Tensor:
        if (
            (type(y) is int or type(y) is float)
            and y
            and type(x) is core.Tensor
            and x.node.dtype in (dtypes.float32, dtypes.float64)
        ):
            number = CONSTANT(bits=_bits_of(y, x.node.dtype, op.name), shape=x.node.shape, dtype=x.node.dtype)
            return apply(op, x, built(number))  # the commonest case, by a shorter way
        operands = promoted(op.name, x, y, floating=op.takes == dtypes.FLOATS)
        if operands[0].dtype in dtypes.HALVES and op in _ARITHMETIC:
            return _arithmetic_on_halves(op, (x, y), operands)
        chosen = on_bool if on_bool and operands[0].dtype == dtypes.bool_ else op
        return derived(apply(chosen, *broadcast(op.name, *operands)), x, y)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = summary
    return function


exp = _of_floats(ew.EXP, "e to the power `x`.")
expm1 = _of_floats(ew.EXPM1, "`exp(x) - 1`, accurate near 0.")
log = _of_floats(ew.LOG, "The natural logarithm.")
log1p = _of_floats(ew.LOG1P, "`log(1 + x)`, accurate near 0.")
sqrt = _of_floats(ew.SQRT, "The square root.")
sin = _of_floats(ew.SIN, "The sine.")
cos = _of_floats(ew.COS, "The cosine.")
tanh = _of_floats(ew.TANH, "The hyperbolic tangent.")
erf = _of_floats(ew.ERF, "The error function.")
sigmoid = _of_floats(ew.SIGMOID, "`1 / (1 + exp(-x))`.")

add = _of_two(ew.ADD, "`x + y`.", on_bool=ew.OR)
subtract = _of_two(ew.SUBTRACT, "`x - y`.")
multiply = _of_two(ew.MULTIPLY, "`x * y`.", on_bool=ew.AND)
divide = _of_two(ew.DIVIDE, "`x / y`. Integers give float32.")
floor_divide = _of_two(ew.FLOOR_DIVIDE, "`x // y`, rounded down. An integer divided by 0 gives 0.")
remainder = _of_two(ew.REMAINDER, "`x % y`, with the sign of `y`.")
pow = _of_two(ew.POW, "`x ** y`. An integer to a negative power is truncated.")
maximum = _of_two(ew.MAXIMUM, "The larger of each pair; NaN if either is.")
minimum = _of_two(ew.MINIMUM, "The smaller of each pair; NaN if either is.")
bitwise_and = _of_two(ew.AND, "`x & y`.")
bitwise_or = _of_two(ew.OR, "`x | y`.")
bitwise_xor = _of_two(ew.XOR, "`x ^ y`.")
left_shift = _of_two(ew.LEFT_SHIFT, "`x << y`. A count outside the width shifts everything out.")
right_shift = _of_two(ew.RIGHT_SHIFT, "`x >> y`. A count outside the width shifts everything out.")
equal = _of_two(ew.EQUAL, "`x == y`.")
not_equal = _of_two(ew.NOT_EQUAL, "`x != y`.")
less = _of_two(ew.LESS, "`x < y`.")
less_equal = _of_two(ew.LESS_EQUAL, "`x <= y`.")


def negative(x: Operand) -> Tensor:
    """`-x`."""
    return derived(apply(ew.NEGATIVE, as_tensor(x, "negative")), x)


def invert(x: Operand) -> Tensor:
    """`~x`."""
    return apply(ew.INVERT, as_tensor(x, "invert"))


def abs(x: Operand) -> Tensor:
    """The absolute value."""
    x = as_tensor(x, "abs")
    if dtypes.is_complex(x.dtype):
        return core.trigonometry.hypot(x.real, x.imag)
    return x if x.dtype.kind in "bu" else apply(ew.ABS, x)


def _whole(op: ew.Elementwise, x: Operand) -> Tensor:
    x = as_tensor(x, op.name)
    return apply(op, x) if dtypes.is_inexact(x.dtype) else x


def floor(x: Operand) -> Tensor:
    """The nearest whole number below."""
    return _whole(ew.FLOOR, x)


def ceil(x: Operand) -> Tensor:
    """The nearest whole number above."""
    return _whole(ew.CEIL, x)


def round(x: Operand, decimals: int = 0) -> Tensor:
    """The nearest number with that many `decimals`; of two, the even one."""
    x, scale = as_tensor(x, "round"), 10.0 ** math.fabs(as_int(decimals, "round", "decimals"))
    if dtypes.is_complex(x.dtype):
        return apply(ew.COMPLEX, round(x.real, decimals), round(x.imag, decimals))
    if decimals == 0 or (decimals > 0 and not dtypes.is_float(x.dtype)):
        return _whole(ew.ROUND, x)
    wide = widen(x) if dtypes.is_float(x.dtype) else cast(x, dtypes.float64)
    return cast(round(wide * scale) / scale if decimals > 0 else round(wide / scale) * scale, x.dtype)


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` is true or not zero, and `y` elsewhere."""
    chosen = cast(as_tensor(condition, "where"), dtypes.bool_)
    return apply(ew.WHERE, *broadcast("where", chosen, *promoted("where", x, y)))


@composite(
    check=checks.floats,
    gradient=widened(lambda t, g, y, x: [-0.5 * g * (y * y * y)]),
    saved=Saved(1),
    signature=OF_X,
    takes_complex=True,
)
def RSQRT(x: Tensor) -> Tensor:
    return cast(1 / sqrt(widen(x)), x.dtype)


def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    return derived(apply(RSQRT, as_float(x, "rsqrt")), x)


@composite(check=checks.numbers, gradient=to_none, saved=Saved(1), signature=OF_X)
def SIGN(x: Tensor) -> Tensor:
    return where(x == x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype), x)


def sign(x: Operand) -> Tensor:
    """-1, 0 or 1; NaN for NaN. Of a complex number, `x / abs(x)`."""
    x = as_tensor(x, "sign")
    if dtypes.is_complex(x.dtype):
        return where(x == 0, 0, divide(x, where(x == 0, 1, abs(x))))
    return x if x.dtype == dtypes.bool_ else apply(SIGN, x)


def _clip_gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Gradients:
    chosen = (low <= x) & (x <= high), (x < low) & (low <= high), (high < x) | (high < low)
    return [where(condition, g, 0) for condition in chosen]


@composite(
    check=checks.alike, gradient=_clip_gradient, saved=Saved(3), signature=Signature(("x", "min", "max"))
)
def CLIP(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return minimum(maximum(x, low), high)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x`, kept between `min` and `max`. Either bound may be None."""
    x, *given = promoted("clip", x, *(bound for bound in (min, max) if bound is not None))
    lowest, highest = dtypes.limits(x.dtype)
    bounds = (lowest if min is None else given[0], highest if max is None else given[-1])
    return apply(CLIP, *broadcast("clip", *promoted("clip", x, *bounds)))


@composite(saved=Saved(1), signature=OF_X, takes_complex=True)
def ISNAN(x: Tensor) -> Tensor:
    return x != x


def isnan(x: Operand) -> Tensor:
    """True where `x` is NaN."""
    return apply(ISNAN, as_tensor(x, "isnan"))


@composite(check=checks.floats, saved=Saved(1), signature=OF_X)
def ISINF(x: Tensor) -> Tensor:
    return abs(x) == math.inf


def isinf(x: Operand) -> Tensor:
    """True where `x` is infinite, with either sign."""
    x = as_float(x, "isinf")
    return isinf(x.real) | isinf(x.imag) if dtypes.is_complex(x.dtype) else apply(ISINF, x)


def isfinite(x: Operand) -> Tensor:
    """True where `x` is neither infinite nor NaN."""
    x = as_float(x, "isfinite")
    return isfinite(x.real) & isfinite(x.imag) if dtypes.is_complex(x.dtype) else abs(x) < math.inf


def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """`x` in another dtype. Float to integer truncates and saturates, and NaN gives 0."""
    wanted = as_dtype(dtype)
    return cast(as_tensor(x, "astype", beside=wanted), wanted)


def bitcast(x: Operand, dtype: DTypeLike) -> Tensor:
    """The same bits, read as another dtype of the same width."""
    x, wanted = as_tensor(x, "bitcast"), as_dtype(dtype)
    if x.dtype == wanted:
        return x
    if x.dtype.itemsize != wanted.itemsize or wanted not in dtypes.NUMBERS:
        raise DTypeError(
            f"bitcast: {x.dtype} cannot be read as {wanted}: it needs a real number type of its width"
        )
    return cast(x, wanted) if x.dtype == dtypes.bool_ else apply(ew.BITCAST, x, dtype=wanted)


def stop_gradient(x: Operand) -> Tensor:
    """`x`, as a constant to `grad`. Each call gives a tensor of its own, whose gradient may be asked for."""
    return distinct(without_gradient(as_tensor(x, "stop_gradient")))


def without_gradient(x: Tensor) -> Tensor:
    """`stop_gradient` for a step inside an op, which equal steps elsewhere may share."""
    return apply(ew.STOP_GRADIENT, x)
