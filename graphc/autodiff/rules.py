"""The gradient rule of each op. A composite that is not listed is differentiated through its body.

A rule takes the gradient `g` of the op's result, that result `y`, and the op's inputs and attributes. It
gives a gradient for each input; one that nobody needs is never reached from an output, and costs nothing.
Rules are ordinary graph, which is what gives gradients of any order.
"""

from __future__ import annotations

import math

from graphc.autodiff import layers, movement, reductions
from graphc.autodiff.attention import attention
from graphc.autodiff.reverse import Gradients, Rule
from graphc.autodiff.windows import window
from graphc.ir import elementwise as ew
from graphc.ir import sources, structured, views
from graphc.ir.node import Op
from graphc.tensors import Tensor, activations, maths
from graphc.tensors.attention import ATTENTION
from graphc.tensors.maths import where
from graphc.tensors.operands import apply, widen
from graphc.tensors.reductions import STD

TARGET = Op("target")  # its input, whose gradient is asked for; only in the copy that `grad` works on


def _widened(rule: Rule) -> Rule:
    """`rule` in float32 or wider, so that a 16-bit gradient is rounded once."""
    return lambda *tensors, **attributes: rule(*map(widen, tensors), **attributes)


def _to_first(g: Tensor, y: Tensor, *inputs: Tensor, **_: object) -> Gradients:
    return [g, *[None] * (len(inputs) - 1)]


def _to_none(g: Tensor, y: Tensor, *inputs: Tensor, **_: object) -> Gradients:
    return [None] * len(inputs)


def _where(g: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Gradients:
    if a.node is b.node:
        return None, g, None
    return None, where(condition, g, 0), where(condition, 0, g)


def _extreme(g: Tensor, a_loses: Tensor, b_loses: Tensor, tie: Tensor) -> Gradients:
    share = where(tie, g * 0.5, g)
    return where(a_loses, 0, share), where(b_loses, 0, share)


def _clip(g: Tensor, y: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Gradients:
    chosen = (low <= x) & (x <= high), (x < low) & (low <= high), (high < x) | (high < low)
    return [where(condition, g, 0) for condition in chosen]


def _pow(g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Gradients:
    # The inner choices keep infinity out of the unused branch, where the next order would multiply it by 0.
    constant, vanishes = exponent == 0, (base == 0) & (exponent >= 0)
    return (
        where(constant, 0, g * (exponent * base ** where(constant, 0, exponent - 1))),
        g * (y * maths.log(where(vanishes, 1, base))),
    )


RULES: dict[Op, Rule] = {
    # Markers and conversions
    TARGET: _to_first,
    sources.REQUIRE: _to_first,
    sources.SHAPED_BY: _to_first,
    sources.EFFECT: _to_first,
    structured.DISTINCT: _to_first,
    ew.COPY: _to_first,
    ew.CAST: _to_first,
    ew.BITCAST: _to_none,
    ew.STOP_GRADIENT: _to_none,
    # Steps
    ew.FLOOR: _to_none,
    ew.CEIL: _to_none,
    ew.ROUND: _to_none,
    ew.FLOOR_DIVIDE: _to_none,
    maths.SIGN: _to_none,
    # Arithmetic
    ew.NEGATIVE: lambda g, y, x: [-g],
    ew.ADD: lambda g, y, a, b: [g, g],
    ew.SUBTRACT: lambda g, y, a, b: [g, -g],
    ew.MULTIPLY: lambda g, y, a, b: [g * b, g * a],
    ew.DIVIDE: _widened(lambda g, y, a, b: [g / b, -g * (y / b)]),
    ew.REMAINDER: _widened(lambda g, y, a, b: [g, -g * (a // b)]),
    ew.POW: _widened(_pow),
    # Smooth functions
    ew.SQRT: _widened(lambda g, y, x: [g / (2 * y)]),
    maths.RSQRT: _widened(lambda g, y, x: [-0.5 * g * (y * y * y)]),
    ew.EXP: lambda g, y, x: [g * y],
    ew.SOFTMAX_WEIGHT: lambda g, y, x: [g * y],
    ew.EXPM1: _widened(lambda g, y, x: [g * maths.exp(x)]),
    ew.LOG: lambda g, y, x: [g / x],
    ew.LOG1P: _widened(lambda g, y, x: [g / (1 + x)]),
    ew.SIN: _widened(lambda g, y, x: [g * maths.cos(x)]),
    ew.COS: _widened(lambda g, y, x: [-g * maths.sin(x)]),
    ew.TANH: _widened(lambda g, y, x: [g * (1 - y * y)]),
    ew.SIGMOID: _widened(lambda g, y, x: [g * (y * (1 - y))]),
    ew.ERF: _widened(lambda g, y, x: [g * (maths.exp(-x * x) * (2 / math.sqrt(math.pi)))]),
    # Choices
    ew.WHERE: _where,
    ew.ABS: lambda g, y, x: [where(x > 0, g, where(x < 0, -g, 0))],
    ew.MAXIMUM: lambda g, y, a, b: _extreme(g, a < b, b < a, a == b),
    ew.MINIMUM: lambda g, y, a, b: _extreme(g, a > b, b > a, a == b),
    maths.CLIP: _clip,
    activations.RELU: lambda g, y, x: [where(y <= 0, 0, g)],
    # Views and indexing
    views.RESHAPE: lambda g, y, x, shape: [apply(views.RESHAPE, g, shape=x.shape)],
    views.RELABEL: lambda g, y, x, shape: [apply(views.RELABEL, g, shape=x.shape)],
    views.TRANSPOSE: lambda g, y, x, axes: [g.permute(views.inverse_permutation(axes))],
    views.BROADCAST: movement.broadcast,
    views.SLICE: movement.slice_,
    views.CONCAT: movement.concat,
    views.WINDOW: window,
    structured.ASSIGN: movement.assign,
    structured.GATHER: movement.gather,
    structured.SCATTER: movement.scatter,
    # Reductions
    structured.SUM: reductions.sum_,
    structured.MAX: reductions.extreme,
    structured.MIN: reductions.extreme,
    structured.PROD: _widened(reductions.prod),
    reductions.PRODUCT_OF_OTHERS: reductions.product_of_others,
    structured.CUMSUM: lambda g, y, x: [g.flip(-1).cumsum(-1).flip(-1)],
    structured.MATMUL: reductions.matmul,
    STD: _widened(reductions.std),
    # Layers
    activations.GELU: _widened(layers.gelu),
    activations.SOFTMAX: _widened(layers.softmax),
    activations.LOG_SOFTMAX: _widened(layers.log_softmax),
    activations.LAYER_NORM: _widened(layers.layer_norm),
    activations.RMS_NORM: _widened(layers.rms_norm),
    ATTENTION: lambda *tensors, **attributes: attention(RULES, *tensors, **attributes),
}
