"""Products, convolutions and norms, with the steps around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphc.importing.refusals import UnsupportedError
from graphc.ir.dtypes import DType
from graphc.nn.norm_functions import normalised_groups
from graphc.onnx import folding
from graphc.onnx.ops import indexing, norms, sampling, shapes, windows
from graphc.onnx.ops.activations import ACTIVATIONS
from graphc.onnx.ops.elementwise import in_float32
from graphc.onnx.ops.products import gemm
from graphc.onnx.registry import Call, chosen, op
from graphc.tensors import Tensor, activations, maths
from graphc.tensors.operands import cast, widen
from graphc.tensors.shapes import along

contributed = partial(op, domain="com.microsoft")

# Each takes its alpha and then its beta or gamma.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: ACTIVATIONS[name] for name in ("Relu", "Sigmoid", "Softplus", "Softsign")},
    "": lambda x: x,
    "Tanh": maths.tanh,
    "Clip": maths.clip,
    "LeakyRelu": lambda x, alpha=0.01: ACTIVATIONS["LeakyRelu"](x, alpha=alpha),
    "Elu": lambda x, alpha=1.0: ACTIVATIONS["Elu"](x, alpha=alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: ACTIVATIONS["ThresholdedRelu"](x, alpha=alpha),
    "Selu": lambda x, alpha, gamma: ACTIVATIONS["Selu"](x, alpha=alpha, gamma=gamma),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ACTIVATIONS["HardSigmoid"](x, alpha=alpha, beta=beta),
    "HardSwish": lambda x, alpha=1 / 6, beta=0.5: x * ACTIVATIONS["HardSigmoid"](x, alpha=alpha, beta=beta),
}


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """A fused op rounds to 16 bits only at its end."""
    return x if bias is None else widen(x) + bias


contributed("Gelu", "BiasGelu")(lambda x, bias=None: cast(biased(x, bias).gelu(), x.dtype))
contributed("FastGelu")(lambda x, bias=None: cast(biased(x, bias).gelu("tanh"), x.dtype))
contributed("GemmFastGelu")(lambda x, w, bias=None: cast(biased(x @ w, bias).gelu("tanh"), x.dtype))
contributed("QuickGelu")(in_float32(lambda x, *, alpha=1.702: x * (x * alpha).sigmoid()))
contributed("BiasAdd")(lambda x, bias, skip: cast(biased(x, bias) + skip, x.dtype))
op("SimplifiedLayerNormalization")(norms.rms_norm)
# These are ONNX's own ops, from before it had them.
contributed("Trilu")(lambda x, k=None, *, upper=1: shapes.triangle(x, k, upper=upper))
contributed("Range")(
    lambda start, limit, delta=None: shapes.arange(start, limit, start * 0 + 1 if delta is None else delta)
)
contributed("GatherND")(indexing.gather_tuples)
contributed("ExpandDims")(lambda x, axis: x.expand_dims(folding.number(axis, "axis")))
contributed("GridSample")(
    lambda x, grid, *, mode="bilinear", padding_mode="zeros", align_corners=0: sampling.grid_sample(
        x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners
    )
)


@contributed("BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = biased(x, bias).chunk(2, -1)
    return cast(values * gates.gelu(), x.dtype)


@contributed("CDist")
def distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    squares = ((a[:, None] - b) ** 2).sum(-1)
    return chosen("metric", metric, {"sqeuclidean": squares, "euclidean": squares.sqrt()})


@contributed("FusedMatMul", "TransposeMatMul")
def fused_product(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.moveaxis(0, -2) if transBatchA else a, b.moveaxis(0, -2) if transBatchB else b
    return gemm(a, b, alpha=alpha, beta=0, transA=transA, transB=transB)


@contributed("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    function = chosen("activation", activation, _ACTIVATIONS)
    given = (x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None)
    return function(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), *given)


@contributed("FusedConv", also=windows.PLACEMENT)
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **placement: Any,
) -> Tensor:
    function = chosen("activation", activation, _ACTIVATIONS)
    result = biased(windows.convolve(x, weight, bias, group=group, **placement), skip)
    return cast(function(result, *activation_params), x.dtype)


@contributed("NhwcConv", also=windows.PLACEMENT)
def channels_last_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **placement: Any
) -> Tensor:
    result = windows.convolve(x.moveaxis(-1, 1), weight.moveaxis(-1, 1), bias, group=group, **placement)
    return result.moveaxis(1, -1)


@contributed("GroupNorm", "SkipGroupNorm")
def skip_group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> tuple[Tensor, Tensor]:
    axis = -1 if channels_last else 1
    total = widen(x.moveaxis(axis, 1))
    if skip is not None:
        total += skip[..., None, None] if skip.ndim == 2 else skip.moveaxis(axis, 1)
    total = biased(total, None if bias is None else along(bias, 1, x.ndim))
    result = norms.by_channel(normalised_groups(total, groups, epsilon), scale, shift)
    result = result.silu() if activation else result
    return cast(result.moveaxis(1, axis), x.dtype), cast(total.moveaxis(1, axis), x.dtype)


def _with_sum(result: Tensor, total: Tensor, dtype: DType, call: Call) -> tuple[Tensor, ...]:
    if call.uses(1, 2):
        raise UnsupportedError("its statistics are not supported")
    return *[cast(result, dtype)] * 3, cast(total, dtype)


@contributed("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    call: Call,
) -> tuple[Tensor, ...]:
    total = biased(widen(x) + skip, bias)
    return _with_sum(activations.layer_norm(total, scale, shift, epsilon), total, x.dtype, call)


@contributed("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12, call: Call
) -> tuple[Tensor, ...]:
    total = biased(widen(x) + skip, bias)
    return _with_sum(activations.rms_norm(total, scale, eps=epsilon), total, x.dtype, call)
