"""ONNX Runtime's own ops that published models often use: quantized ones, and its simpler fusions."""

from __future__ import annotations

from functools import partial

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.onnx.ops import norms, quantization
from graphc.onnx.ops.elementwise import in_float32
from graphc.onnx.reading import element_type_of
from graphc.onnx.registry import Call, op
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, activations, quantized
from graphc.tensors.operands import cast, widen

contributed = partial(op, domain="com.microsoft")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """A fused op rounds to 16 bits only at its end."""
    return x if bias is None else widen(x) + bias


contributed("QuantizeLinear")(quantization.quantize)
contributed("DequantizeLinear")(quantization.dequantize)
contributed("Gelu", "BiasGelu")(lambda x, bias=None: cast(_biased(x, bias).gelu(), x.dtype))
contributed("FastGelu")(lambda x, bias=None: cast(_biased(x, bias).gelu("tanh"), x.dtype))
contributed("QuickGelu")(in_float32(lambda x, *, alpha=1.702: x * (x * alpha).sigmoid()))
op("SimplifiedLayerNormalization")(norms.rms_norm)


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
    total = _biased(widen(x) + skip, bias)
    return _with_sum(activations.layer_norm(total, scale, shift, epsilon), total, x.dtype, call)


@contributed("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12, call: Call
) -> tuple[Tensor, ...]:
    total = _biased(widen(x) + skip, bias)
    return _with_sum(activations.rms_norm(total, scale, eps=epsilon), total, x.dtype, call)


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (x.astype(scale.dtype) - (0 if zero is None else zero.reshape(()))) * scale.reshape(())


def _like(x: Tensor, result: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return quantization.quantize(result, scale, zero, output_dtype=element_type_of(x))


contributed("QLinearAdd")(lambda *given: _like(given[0], _real(*given[:3]) + _real(*given[3:6]), *given[6:]))
contributed("QLinearMul")(lambda *given: _like(given[0], _real(*given[:3]) * _real(*given[3:6]), *given[6:]))


@contributed("QLinearGlobalAveragePool")
def quantized_mean(x: Tensor, scale: Tensor, zero: Tensor, *result: Tensor, channels_last: int = 0) -> Tensor:
    space = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _like(x, _real(x, scale, zero).mean(space, keepdims=True), *result)


@contributed("QGemm")
def quantized_gemm(*given: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero = given[:6]
    bias, scale, zero = (*given[6:], None, None, None)[:3]
    totals = quantization.integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    result = _biased(totals, bias) * (a_scale * b_scale * alpha)
    return result if scale is None else quantization.quantize(result, scale, zero)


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
    return cast(_biased(x @ weight.T, bias), x.dtype)
