"""Functions of a float's sign, exponent and bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.ir import dtypes
from graphc.tensors import maths
from graphc.tensors.operands import Operand, as_float, as_tensor, cast, promoted, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def _bits(x: Tensor) -> Tensor:
    return maths.bitcast(x, dtypes.signed(x.dtype))


def signbit(x: Operand) -> Tensor:
    """True for negative numbers and for -0.0."""
    x = as_tensor(x, "signbit")
    return _bits(x) < 0 if dtypes.is_float(x.dtype) else x < False


def copysign(x: Operand, sign: Operand) -> Tensor:
    """The size of `x` with the sign bit of `sign`."""
    x = as_float(x, "copysign")
    return maths.where(signbit(sign), -abs(x), abs(x))


def nextafter(x: Operand, towards: Operand) -> Tensor:
    """The float next to `x` in the direction of `towards`."""
    x, towards = promoted("nextafter", x, towards, floating=True)
    size = _bits(abs(x))
    grows = (x == 0) | ((towards > x) == (x > 0))
    moved = maths.bitcast(maths.where(grows, size + 1, size - 1), x.dtype)
    moved = copysign(moved, maths.where(x == 0, towards, x))
    return maths.where((x < towards) | (x > towards), moved, maths.where(x == x, towards, x))


def frexp(x: Operand) -> tuple[Tensor, Tensor]:
    """A fraction whose size is in [0.5, 1), and an int32 power of 2. That is 0 for 0, inf and NaN."""
    given = as_float(x, "frexp")
    x = widen(given)
    width = dtypes.digits(x.dtype) - 1
    half = 2 ** (8 * x.dtype.itemsize - width - 2) - 2  # the biased exponent of 0.5
    is_subnormal = _bits(abs(x)) >> width == 0
    bits = _bits(abs(maths.where(is_subnormal, x * 2.0**width, x)))
    fraction = copysign(maths.bitcast(bits & (2**width - 1) | half << width, x.dtype), x)
    power = cast(bits >> width, dtypes.int32) - half - cast(is_subnormal, dtypes.int32) * width
    is_plain = maths.isfinite(x) & (x != 0)
    return cast(maths.where(is_plain, fraction, x), given.dtype), maths.where(is_plain, power, 0)
