"""The windows of signal processing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import typed
from graphc.pytorch.registry import Call, lower_all
from graphc.symbolic import Size
from graphc.tensors import Tensor, bessel, creation, maths
from graphc.tensors.operands import cast


def _window(shape: Callable[..., Any]) -> Callable[..., Tensor]:
    """`shape` gets each point's distance from the middle, which is 1 at the ends."""

    def lowered(size: Size, periodic: bool = True, *options: Any, call: Call) -> Tensor:
        dtype, span = dtypes.working(call.dtype), size - (not periodic)
        distances = cast(abs(2 * creation.iota(size) - span), dtype) / span
        values = shape(distances, *(typed(option, dtype) for option in options))
        return maths.where(typed(size, dtypes.int64) == 1, 1, values)

    return lowered


lower_all(
    {
        "bartlett_window": _window(lambda x: 1 - x),
        "blackman_window": _window(
            lambda x: 0.42 + 0.5 * maths.cos(math.pi * x) + 0.08 * maths.cos(math.tau * x)
        ),
        "hamming_window": _window(lambda x, alpha=0.54, beta=0.46: alpha + beta * maths.cos(math.pi * x)),
        "kaiser_window": _window(
            lambda x, beta=12.0: (
                bessel.i0(beta * maths.sqrt((1 - x) * (1 + x))) / bessel.i0(typed(beta, x.dtype))
            )
        ),
    }
)
