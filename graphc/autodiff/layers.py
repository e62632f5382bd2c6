"""Gradient rules of GELU, softmax and the norms: fewer passes and stored values than their bodies give."""

from __future__ import annotations

import math

from graphc.autodiff.reverse import Gradients
from graphc.tensors import Tensor, maths
from graphc.tensors.activations import GELU_CUBIC, GELU_SLOPE


def gelu(g: Tensor, y: Tensor, x: Tensor, approximate: str) -> Gradients:
    if approximate == "none":
        density = maths.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return [g * (0.5 * (1 + maths.erf(x * math.sqrt(0.5))) + x * density)]
    linear = 2 * GELU_SLOPE
    quadratic = x * x * (linear * GELU_CUBIC)
    gate = maths.sigmoid(x * (linear + quadratic))
    return [g * (gate + gate * (1 - gate) * x * (linear + 3 * quadratic))]


def softmax(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    return [y * (g - (g * y).sum(axes, keepdims=True))]


def log_softmax(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    # Not exp(y): the exponential would magnify the rounding of a 16-bit result.
    return [g - maths.exp(x.log_softmax(axes)) * g.sum(axes, keepdims=True)]


def rms_norm(g: Tensor, y: Tensor, x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool) -> Gradients:
    scale = maths.rsqrt((x * x).mean(-1, keepdims=True) + eps)
    normalised = x * scale
    weighted = g * affine[0] if has_weight else g
    to_x = (weighted - normalised * (weighted * normalised).mean(-1, keepdims=True)) * scale
    return [to_x, None, *(g * normalised if has_weight and at == 0 else g for at in range(len(affine)))]


def layer_norm(g: Tensor, y: Tensor, x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool) -> Gradients:
    """It is the RMS norm of the centred input, and centring is its own transpose."""
    to_centred, *others = rms_norm(g, y, _centred(x), eps, *affine, has_weight=has_weight)
    assert to_centred is not None
    return [_centred(to_centred), *others]


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdims=True)
