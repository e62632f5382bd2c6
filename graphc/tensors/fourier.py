"""The `FOURIER` op, and roots of unity. `graphc.fft` builds every length from these."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DType
from graphc.ir.forms import Saved
from graphc.ir.gradients import Gradients
from graphc.ir.node import Node
from graphc.ir.structured import FOURIER_PASSES
from graphc.symbolic import Size
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, cast, composite

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.complex_maths import Parts
    from graphc.tensors.core import Tensor


def roots_of_unity(steps: Tensor, length: Size, dtype: DType) -> Parts:
    """`exp(-2 pi i steps / length)`, for steps from 0 to `length`. Angles are reduced in integers."""
    quarters = 4 * steps
    cosine = length - maths.minimum(quarters, 4 * length - quarters)
    sine = maths.minimum(maths.maximum(-quarters, quarters - 2 * length), 4 * length - quarters)
    real, imag = (maths.sin(cast(angle, dtype) / length * (math.pi / 2)) for angle in (cosine, sine))
    return real, imag


def _check(real: Node, imag: Node) -> None:
    checks.alike(real, imag)
    checks.has_axes(real, 1)
    checks.expect(real.dtype in (dtypes.float32, dtypes.float64), f"it is not defined for {real.dtype}")


def _gradient(t: Toolkit, g: Tensor, y: Tensor, *parts: Tensor) -> Gradients:
    """The adjoint is the transform of the numbers with their parts swapped, swapped back."""
    return fourier(g[..., 1, :], g[..., 0, :])[::-1]


@composite(check=_check, gradient=_gradient, saved=Saved(2))
def FOURIER(real: Tensor, imag: Tensor) -> Tensor:
    """The transform along the last axis, as `[..., 2, n]`. It is fast if `n` has only small factors."""
    length = real.shape[-1]
    return apply(FOURIER_PASSES, real, imag, shapes.stack(roots_of_unity(iota(length), length, real.dtype)))


def fourier(real: Tensor, imag: Tensor) -> Parts:
    both = apply(FOURIER, real, imag)
    return both[..., 0, :], both[..., 1, :]
