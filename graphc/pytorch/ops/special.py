"""Elementwise functions that are formulas: trigonometry, and most of `torch.special`."""

from __future__ import annotations

import math

from graphc.pytorch.ops.elementwise import operands, pointwise
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.tensors import Tensor, bessel, error_functions, floats, gamma, logarithms, maths, trigonometry
from graphc.tensors.operands import cast


@lowers("polygamma")
def polygamma(order: int, x: Tensor, *, call: Call) -> Tensor:
    return gamma.polygamma(order, *operands(call, x))


def _spherical_j0(x: Tensor) -> Tensor:
    return maths.where(x == 0, 1, maths.where(maths.isinf(x), 0, maths.sin(x) / x))


lower_all(
    {
        "frexp prims.frexp": floats.frexp,
        "nextafter prims.nextafter": lambda x, y, *, call: floats.nextafter(
            cast(x, call.dtype), cast(y, call.dtype)
        ),
    }
)
pointwise(
    {
        "tan prims.tan": trigonometry.tan,
        "asin prims.asin": trigonometry.arcsin,
        "acos prims.acos": trigonometry.arccos,
        "atan prims.atan": trigonometry.arctan,
        "atan2 prims.atan2": trigonometry.arctan2,
        "sinh prims.sinh": trigonometry.sinh,
        "cosh prims.cosh": trigonometry.cosh,
        "asinh prims.asinh": trigonometry.arcsinh,
        "acosh prims.acosh": trigonometry.arccosh,
        "atanh prims.atanh": trigonometry.arctanh,
        "hypot prims.hypot": trigonometry.hypot,
        "angle": lambda x: maths.where(x == x, cast(x < 0, x.dtype) * math.pi, x),
        "logaddexp": logarithms.logaddexp,
        "erfc prims.erfc": error_functions.erfc,
        "erfinv prims.erf_inv": error_functions.erfinv,
        "special_erfcx prims.erfcx": error_functions.erfcx,
        "special_ndtri prims.ndtri": error_functions.ndtri,
        "special_log_ndtr": error_functions.log_ndtr,
        "lgamma prims.lgamma": gamma.lgamma,
        "digamma prims.digamma": gamma.digamma,
        "special_zeta prims.zeta": gamma.zeta,
        "i0 special_modified_bessel_i0 prims.bessel_i0": bessel.i0,
        "special_i1 special_modified_bessel_i1 prims.bessel_i1": bessel.i1,
        "special_i0e prims.bessel_i0e": bessel.i0e,
        "special_i1e prims.bessel_i1e": bessel.i1e,
        "special_bessel_j0 prims.bessel_j0": bessel.j0,
        "special_bessel_j1 prims.bessel_j1": bessel.j1,
        "special_bessel_y0": bessel.y0,
        "special_bessel_y1": bessel.y1,
        "special_modified_bessel_k0": bessel.k0,
        "special_modified_bessel_k1": bessel.k1,
        "special_scaled_modified_bessel_k0": bessel.k0e,
        "special_scaled_modified_bessel_k1": bessel.k1e,
        "special_spherical_bessel_j0 prims.spherical_bessel_j0": _spherical_j0,
        "special_airy_ai": bessel.airy_ai,
    }
)
