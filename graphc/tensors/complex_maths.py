"""Functions of the complex number `x + iy`, from its parts to its result's.

Branch cuts, infinities and signed zeros are as in C99's annex G. The inverse functions follow Kahan's
"Branch cuts for complex elementary functions". Nothing here is differentiated: each op has its own rule.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias

from graphc.ir import dtypes
from graphc.tensors import maths, trigonometry
from graphc.tensors.floats import copysign, signbit
from graphc.tensors.maths import isfinite, isinf, where
from graphc.tensors.operands import scalar
from graphc.tensors.trigonometry import arctan2, hypot

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

Parts: TypeAlias = "tuple[Tensor, Tensor]"
_LARGE = 1e9  # beyond it, 1 is lost beside a square in either precision


def _chosen(condition: Tensor, first: Parts, second: Parts) -> Parts:
    return where(condition, first[0], second[0]), where(condition, first[1], second[1])


def _longer(x: Tensor, y: Tensor) -> Tensor:
    return maths.maximum(abs(x), abs(y))


def multiply(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Parts:
    return a * x - b * y, a * y + b * x


def divide(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Parts:
    """Smith's method, which squares nothing."""
    is_flat = abs(x) >= abs(y)
    (long, short), (a, b) = _chosen(is_flat, (x, y), (y, -x)), _chosen(is_flat, (a, b), (b, -a))
    ratio = where(long == 0, 0, short / long)
    size = long + short * ratio
    return _chosen(long == 0, (a / 0.0, b / 0.0), ((a + b * ratio) / size, (b - a * ratio) / size))


def sqrt(x: Tensor, y: Tensor) -> Parts:
    # Scaled, so that the sum below neither overflows nor loses a subnormal's digits.
    longer, lift = _longer(x, y), scalar(2.0 ** (dtypes.digits(x.dtype) + 1), x.dtype, "sqrt")
    scale = where(longer > _LARGE, 0.25, where(longer < 1 / _LARGE, lift, 1))
    root = (
        maths.sqrt((abs(x) * (scale * scale) + hypot(x * (scale * scale), y * (scale * scale))) / 2) / scale
    )
    other = where(root == 0, y, y / (2 * root))
    real, imag = _chosen(x < 0, (abs(other), copysign(root, y)), (root, other))
    return _chosen(isinf(y), (abs(y), y), (real, imag))


def exp(x: Tensor, y: Tensor) -> Parts:
    is_near_overflow = x > 80
    size = maths.exp(where(is_near_overflow, x - 64, x))
    real, imag = (size * part for part in (maths.cos(y), maths.sin(y)))
    real, imag = _chosen(is_near_overflow, (real * math.exp(64), imag * math.exp(64)), (real, imag))
    has_no_angle = isinf(x) & ~isfinite(y)
    return where(has_no_angle, size, real), where(y == 0, y, where(has_no_angle & (x < 0), 0, imag))


def exp2(x: Tensor, y: Tensor) -> Parts:
    return exp(x * math.log(2), y * math.log(2))


def expm1(x: Tensor, y: Tensor) -> Parts:
    (real, imag), half = exp(x, y), maths.sin(y / 2)
    return where(abs(x) < 1, maths.expm1(x) * maths.cos(y) - 2 * half * half + 0.0, real - 1), imag


def _log_size(x: Tensor, y: Tensor) -> Tensor:
    long, short = _longer(x, y), maths.minimum(abs(x), abs(y))
    is_near_one, ratio = (long > 0.5) & (long < 1.5), where(long == 0, 0, short / long)
    excess = where(is_near_one, (long - 1) * (long + 1) + short * short, ratio * ratio)
    size = where(is_near_one, 0, maths.log(long)) + maths.log1p(excess) / 2
    return where(isinf(x) | isinf(y), math.inf, size)


def log(x: Tensor, y: Tensor) -> Parts:
    return _log_size(x, y), arctan2(y, x)


def log2(x: Tensor, y: Tensor) -> Parts:
    return _log_size(x, y) / math.log(2), arctan2(y, x) / math.log(2)


def log10(x: Tensor, y: Tensor) -> Parts:
    return _log_size(x, y) / math.log(10), arctan2(y, x) / math.log(10)


def log1p(x: Tensor, y: Tensor) -> Parts:
    real, imag = log(1 + x, y)
    return where(_longer(x, y) < 0.5, maths.log1p(x * (2 + x) + y * y) / 2, real), imag


def pow(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Parts:
    real, imag = exp(*multiply(*log(a, b), x, y))
    is_one, is_zero = (x == 0) & (y == 0), (a == 0) & (b == 0) & (x > 0)
    return where(is_one, 1, where(is_zero, 0, real)), where(is_one | is_zero, 0, imag)


def sinh(x: Tensor, y: Tensor) -> Parts:
    real = where(~isfinite(y) & ((x == 0) | isinf(x)), x, trigonometry.sinh(x) * maths.cos(y))
    return real, where(y == 0, y, trigonometry.cosh(x) * maths.sin(y))


def cosh(x: Tensor, y: Tensor) -> Parts:
    real = where(~isfinite(y) & isinf(x), math.inf, trigonometry.cosh(x) * maths.cos(y))
    imag = where(~isfinite(y) & (x == 0), 0, trigonometry.sinh(x) * maths.sin(y))
    return real, where(y == 0, where(signbit(x), -y, y), imag)


def tanh(x: Tensor, y: Tensor) -> Parts:
    sine, cosine, size = maths.sin(y), maths.cos(y), trigonometry.sinh(x)
    divisor = size * size + cosine * cosine
    near = size * maths.sqrt(1 + size * size) / divisor, sine * cosine / divisor
    far = copysign(where(isfinite(y) | isinf(x), 1, y - y), x), 4 * sine * cosine * maths.exp(-2 * abs(x))
    real, imag = _chosen(abs(x) > 20, far, near)
    return where(x == 0, x, real), where(y == 0, y, where(isinf(x) & ~isfinite(y), copysign(0, y), imag))


def sin(x: Tensor, y: Tensor) -> Parts:
    return sinh(y, x)[::-1]


def cos(x: Tensor, y: Tensor) -> Parts:
    return cosh(-y, x)


def tan(x: Tensor, y: Tensor) -> Parts:
    return tanh(y, x)[::-1]


def _arcs(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The real parts of arcsin and of arccos, and the imaginary part of arcsin."""
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    is_large = (abs(x) > _LARGE) | (abs(y) > _LARGE)
    sine = arctan2(x, where(is_large, abs(y), a * c - b * d))
    cosine = arctan2(*_chosen(is_large, (abs(y), x), (a, c)))
    size = where(is_large, _log_size(x, y) + math.log(2), trigonometry.arcsinh(a * d - b * c))
    cosine = where(x == 0, math.pi / 2, where(is_large, cosine, 2 * cosine))
    return where(x == 0, x, sine), cosine, copysign(size, y)


def arcsin(x: Tensor, y: Tensor) -> Parts:
    real, _, imag = _arcs(x, y)
    return real, imag


def arccos(x: Tensor, y: Tensor) -> Parts:
    _, real, imag = _arcs(x, y)
    return real, -imag


def arcsinh(x: Tensor, y: Tensor) -> Parts:
    return arcsin(y, x)[::-1]


def arccosh(x: Tensor, y: Tensor) -> Parts:
    real, imag = arccos(x, y)
    return abs(imag), copysign(real, y)


def arctanh(x: Tensor, y: Tensor) -> Parts:
    size, length, is_large = abs(x), hypot(x, y), (abs(x) > _LARGE) | (abs(y) > _LARGE)
    gap = hypot(1 - size, y)
    near = where(gap < 1 / _LARGE, (math.log(2) - maths.log(gap)) / 2, maths.log1p(4 * size / gap / gap) / 4)
    real = where(isinf(length) | (x == 0), 0, where(is_large, size / length / length, near))
    imag = arctan2(2 * y, (1 - size) * (1 + size) - y * y) / 2
    imag = where(size == 1, where(y == 0, y, copysign(arctan2(2, -abs(y)) / 2, y)), imag)
    far = copysign(math.pi / 2 - where(isinf(length), 0, abs(y) / length / length), y)
    return copysign(real, x), where((is_large & (y == y) & (x == x)) | isinf(y), far, imag)


def arctan(x: Tensor, y: Tensor) -> Parts:
    return arctanh(y, x)[::-1]
