"""The standard's elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.array_api import arrays, dispatch, meanings
from graphc.array_api.arrays import Array
from graphc.ir import dtypes
from graphc.tensors import Tensor, complex_parts, floats, logarithms, maths, trigonometry
from graphc.tensors.operands import promoted


def _unary(meaning: Callable[[Any], Tensor]) -> Callable[[Tensor], Array]:
    def function(x: Tensor, /) -> Any:
        return dispatch.elementwise(meaning, x)

    function.__doc__ = meaning.__doc__
    return function


def _binary(meaning: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Array]:
    def function(x1: Any, x2: Any, /) -> Any:
        return dispatch.elementwise(meaning, x1, x2)

    function.__doc__ = meaning.__doc__
    return function


abs, sign, negative = map(_unary, (maths.abs, maths.sign, maths.negative))
positive, square, reciprocal = map(_unary, (lambda x: x, lambda x: x * x, lambda x: 1 / x))
ceil, floor, round, trunc = map(_unary, (maths.ceil, maths.floor, maths.round, meanings.trunc))
sqrt, exp, expm1, log, log1p = map(_unary, (maths.sqrt, maths.exp, maths.expm1, maths.log, maths.log1p))
log2, log10 = map(_unary, (logarithms.log2, logarithms.log10))
sin, cos, tan = map(_unary, (maths.sin, maths.cos, trigonometry.tan))
sinh, cosh, tanh = map(_unary, (trigonometry.sinh, trigonometry.cosh, maths.tanh))
asin, acos, atan = map(_unary, (trigonometry.arcsin, trigonometry.arccos, trigonometry.arctan))
asinh, acosh, atanh = map(_unary, (trigonometry.arcsinh, trigonometry.arccosh, trigonometry.arctanh))
real, imag, conj = map(_unary, (complex_parts.real, complex_parts.imag, complex_parts.conj))
isnan, isinf, isfinite, signbit = map(_unary, (maths.isnan, maths.isinf, maths.isfinite, floats.signbit))
bitwise_invert, logical_not = map(_unary, (maths.invert, meanings.on_truth(maths.invert)))

add, subtract, multiply, divide = map(_binary, (maths.add, maths.subtract, maths.multiply, maths.divide))
floor_divide, remainder = map(_binary, (meanings.floor_divide, maths.remainder))
maximum, minimum, logaddexp = map(_binary, (maths.maximum, maths.minimum, logarithms.logaddexp))
atan2, hypot, nextafter = map(_binary, (trigonometry.arctan2, trigonometry.hypot, floats.nextafter))
copysign = _binary(lambda x, y: floats.copysign(*promoted("copysign", x, y, floating=True)))
equal, not_equal, less, less_equal = map(
    _binary, (maths.equal, maths.not_equal, maths.less, maths.less_equal)
)
greater, greater_equal = _binary(lambda x, y: maths.less(y, x)), _binary(lambda x, y: maths.less_equal(y, x))
bitwise_left_shift, bitwise_right_shift = map(_binary, (maths.left_shift, maths.right_shift))
_BITWISE = maths.bitwise_and, maths.bitwise_or, maths.bitwise_xor
bitwise_and, bitwise_or, bitwise_xor = map(_binary, _BITWISE)
logical_and, logical_or, logical_xor = map(_binary, map(meanings.on_truth, _BITWISE))


def pow(x1: Any, x2: Any, /) -> Any:
    """`x1 ** x2`."""
    return arrays.power(x1, x2)


def clip(x: Tensor, /, min: Any = None, max: Any = None) -> Any:
    """`x`, kept between `min` and `max`, in its own dtype."""
    lowest, highest = dtypes.limits(x.dtype)
    bounds = [lowest if min is None else min, highest if max is None else max]
    if dtypes.is_integer(x.dtype):  # a bound may lie beyond its range
        bounds = [sorted([lowest, end, highest])[1] if type(end) is int else end for end in bounds]
    return arrays.converted(dispatch.elementwise(maths.clip, x, *bounds), x.dtype)


def where(condition: Tensor, x1: Any, x2: Any, /) -> Any:
    """`x1` where `condition` is true, and `x2` elsewhere."""
    return dispatch.elementwise(maths.where, condition, x1, x2)
