"""Complex numbers from their parts, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.ir import dtypes
from graphc.ir.elementwise import COMPLEX, IMAG, REAL
from graphc.tensors.creation import zeros_like
from graphc.tensors.operands import Operand, apply, as_float, as_tensor, broadcast, promoted, widen
from graphc.tensors.trigonometry import arctan2

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def complex(real: Operand, imag: Operand) -> Tensor:
    """`real + 1j * imag`, whose parts stay as they are even where one is infinite."""
    return apply(COMPLEX, *broadcast("complex", *map(widen, promoted("complex", real, imag, floating=True))))


def real(x: Operand) -> Tensor:
    """The real part."""
    x = as_tensor(x, "real")
    return apply(REAL, x) if dtypes.is_complex(x.dtype) else x


def imag(x: Operand) -> Tensor:
    """The imaginary part."""
    x = as_tensor(x, "imag")
    return apply(IMAG, x) if dtypes.is_complex(x.dtype) else zeros_like(x)


def conj(x: Operand) -> Tensor:
    """The complex conjugate."""
    x = as_tensor(x, "conj")
    return apply(COMPLEX, x.real, -x.imag) if dtypes.is_complex(x.dtype) else x


def angle(x: Operand) -> Tensor:
    """The angle from the positive real axis, from -pi to pi."""
    x = as_float(x, "angle")
    return arctan2(x.imag, x.real)
