"""ONNX Runtime's own ops that published models often use: low-bit products, and its simpler fusions."""

from __future__ import annotations

from functools import partial

from graphc.ir import dtypes
from graphc.onnx.model import UnsupportedError
from graphc.onnx.ops import norms, quantization
from graphc.onnx.registry import Call, op
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, activations, quantized

contributed = partial(op, domain="com.microsoft")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


contributed("QuantizeLinear")(quantization.quantize)
contributed("DequantizeLinear")(quantization.dequantize)
contributed("Gelu", "BiasGelu")(lambda x, bias=None: _biased(x, bias).gelu())
contributed("FastGelu")(lambda x, bias=None: _biased(x, bias).gelu("tanh"))
contributed("QuickGelu")(lambda x, *, alpha=1.702: x * (x * alpha).sigmoid())
op("SimplifiedLayerNormalization")(norms.rms_norm)


def _with_sum(result: Tensor, total: Tensor, call: Call) -> tuple[Tensor, ...]:
    if call.uses(1, 2):
        raise UnsupportedError("its statistics are not supported")
    return result, result, result, total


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
    total = _biased(x + skip, bias)
    return _with_sum(activations.layer_norm(total, scale, shift, epsilon), total, call)


@contributed("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12, call: Call
) -> tuple[Tensor, ...]:
    total = _biased(x + skip, bias)
    return _with_sum(activations.rms_norm(total, scale, eps=epsilon), total, call)


@contributed("MatMulNBits")
def low_bit_product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_of_each: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if bits not in (4, 8) or group_of_each is not None:
        raise UnsupportedError("only 4 and 8 bits, in groups of neighbours, are supported")
    groups = ceil_div(K, block_size)
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zeros = quantized.unpacked(zeros, bits)[:, :groups] if zeros.dtype == dtypes.uint8 else zeros
    weight = quantized.dequantize(
        codes.reshape(N, -1), scales.reshape(N, groups), zeros, bits=bits, size=K, dtype=x.dtype
    )
    return _biased(x @ weight.T, bias)
