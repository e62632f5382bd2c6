"""Ops on quantized activations, and products and look-ups with quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.onnx import folding
from graphc.onnx.narrow import Narrow
from graphc.onnx.ops import indexing, quantization, recurrent, windows
from graphc.onnx.ops.activations import ACTIVATIONS
from graphc.onnx.ops.onnxruntime.fusions import biased, contributed
from graphc.onnx.ops.shapes import as_matrix
from graphc.onnx.reading import element_type_of
from graphc.onnx.registry import Call, chosen
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, creation, maths, quantized, shapes
from graphc.tensors.operands import as_axis, cast

_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
# Quantiles of the normal distribution, from "QLoRA: Efficient Finetuning of Quantized LLMs", appendix E.
_NF4 = [
    *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1),
]

contributed("QuantizeLinear")(quantization.quantize)
contributed("DequantizeLinear")(quantization.dequantize)
contributed("MatMulInteger16")(lambda a, b: quantization.integer_product(a, b))


def real(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return (x.astype(scale.dtype) - (0 if zero is None else zero.reshape(()))) * scale.reshape(())


def _like(x: Tensor, result: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return quantization.quantize(result, scale, zero, output_dtype=element_type_of(x))


def _through(function: Callable[[Tensor], Tensor], *given: Tensor) -> Tensor:
    """For an op that takes one tensor with its scale and zero point, and then the result's."""
    return _like(given[0], function(real(*given[:3])), *given[3:])


def _on_images(function: Callable[[Tensor], Tensor], channels_last: int) -> Callable[[Tensor], Tensor]:
    return (lambda x: function(x.moveaxis(-1, 1)).moveaxis(1, -1)) if channels_last else function


contributed("QLinearAdd")(lambda *given: _like(given[0], real(*given[:3]) + real(*given[3:6]), *given[6:]))
contributed("QLinearMul")(lambda *given: _like(given[0], real(*given[:3]) * real(*given[3:6]), *given[6:]))
contributed("QLinearSigmoid")(lambda *given: _through(maths.sigmoid, *given))
contributed("QLinearLeakyRelu")(
    lambda *given, alpha=0.01: _through(lambda x: ACTIVATIONS["LeakyRelu"](x, alpha=alpha), *given)
)


@contributed("QLinearWhere")
def quantized_where(condition: Tensor, *given: Tensor) -> Tensor:
    return _like(given[0], maths.where(condition, real(*given[:3]), real(*given[3:6])), *given[6:])


@contributed("QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *given: Tensor, axis: int) -> Tensor:
    parts = [real(*given[at : at + 3]) for at in range(0, len(given), 3)]
    return _like(given[0], shapes.concat(parts, axis), scale, zero)


@contributed("QLinearSoftmax")
def quantized_softmax(
    x: Tensor, scale: Tensor, zero: Tensor | None, *result: Tensor, opset: int, axis: int | None = None
) -> Tensor:
    values = real(x, scale, zero)
    if opset >= 13:
        weights = values.softmax(-1 if axis is None else axis)
    else:
        weights = as_matrix(values, axis=1 if axis is None else axis).softmax().reshape(x.shape)
    steps = (1 / result[0].reshape(())).floor()
    return _like(x, weights * steps, creation.ones(()), *result[1:])


@contributed("QLinearGlobalAveragePool")
def quantized_mean(*given: Tensor, channels_last: int = 0) -> Tensor:
    return _through(_on_images(lambda x: x.mean(range(2, x.ndim), keepdims=True), channels_last), *given)


@contributed("QLinearAveragePool", also=windows.PLACEMENT)
def quantized_pool(
    *given: Tensor, channels_last: int = 0, count_include_pad: int = 0, **placement: Any
) -> Tensor:
    def pool(x: Tensor) -> Tensor:
        return windows.average_pool(x, count_include_pad=count_include_pad, **placement)

    return _through(_on_images(pool, channels_last), *given)


@contributed("NhwcMaxPool", also=windows.PLACEMENT)
def channels_last_max_pool(x: Tensor, *, call: Call, **placement: Any) -> Tensor:
    return _on_images(lambda x: windows.max_pool(x, call=call, **placement)[0], True)(x)


@contributed("QLinearConv", also=windows.PLACEMENT)
def quantized_convolution(
    x: Tensor, *given: Tensor, group: int = 1, channels_last: int = 0, **placement: Any
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        return quantization.quantized_convolution(x, *given, group=group, **placement)

    return _on_images(convolve, channels_last)(x)


@contributed("QGemm")
def quantized_gemm(*given: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero = given[:6]
    bias, scale, zero = (*given[6:], None, None, None)[:3]
    totals = quantization.integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    result = biased(totals, bias) * (a_scale * b_scale * alpha)
    return result if scale is None else quantization.quantize(result, scale, zero)


@contributed("MatMulIntegerToFloat")
def scaled_integer_product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    totals = cast(quantization.integer_product(a, b, a_zero, b_zero), dtypes.float32)
    return cast(biased(totals * (cast(a_scale, totals.dtype) * b_scale), bias), a_scale.dtype)


@contributed("DynamicQuantizeMatMul")
def dynamic_product(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantization.quantize_by_range(x)
    return scaled_integer_product(a, b, a_scale, b_scale, a_zero, b_zero, bias)


_quantized_lstm = recurrent.lstm_of(lambda x: real(*quantization.quantize_by_range(x)))
_LSTM_DEFAULTS = dict.fromkeys(["hidden_size", "activations", "activation_alpha", "activation_beta", "clip"])


@contributed("DynamicQuantizeLSTM", also=[*_LSTM_DEFAULTS, "input_forget"])
def dynamic_lstm(
    x: Tensor, *given: Tensor, direction: str = "forward", **attributes: Any
) -> tuple[Tensor, ...]:
    def weight(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        each = (codes.shape[0], -1, 1)  # direction, gate and input
        return (cast(codes.mT, scale.dtype) - zero.reshape(each)) * scale.reshape(each)

    weights = weight(given[0], *given[7:9]), weight(given[1], *given[9:])
    return _quantized_lstm(x, *weights, *given[2:7], direction=direction, **(_LSTM_DEFAULTS | attributes))


def _unpacked(codes: Tensor, bits: int) -> Tensor:
    if bits == 2:
        return ((codes[..., None] >> cast(creation.iota(4) * 2, dtypes.uint8)) & 3).flatten(-2)
    return quantized.unpacked(codes, chosen("bits", bits, {4: 4, 8: 8}))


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
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked:
        raise UnsupportedError("its weights are packed for one kind of GPU")
    groups, held = ceil_div(K, block_size), chosen("bits", bits, {2: 4, 4: 4, 8: 8})
    codes, scales = codes.reshape(N, -1), scales.reshape(N, groups)
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zeros = _unpacked(zeros, bits)[:, :groups] if zeros.dtype == dtypes.uint8 else zeros
    elif bits == 2 or group_of_each is not None:
        zeros = creation.full((N, groups), 2 ** (bits - 1), dtypes.uint8)
    if group_of_each is not None:
        assert zeros is not None
        scales, zeros = (cast(part, dtypes.float32).take(group_of_each[:K], 1) for part in (scales, zeros))
        weight = cast((_unpacked(codes, bits)[:, :K] - zeros) * scales, x.dtype)
    else:
        if bits == 2:  # products take 4 bits at least
            codes = _unpacked(codes, bits)
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        weight = quantized.dequantize(codes, scales, zeros, bits=held, size=K, dtype=x.dtype)
    return cast(biased(x @ weight.T, bias), x.dtype)


@contributed("MatMulBnb4")
def table_product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    table = np.array(chosen("quant_type", quant_type, {0: [*_FP4, *(-x for x in _FP4)], 1: _NF4}), "float32")
    nibbles = shapes.stack([codes.ravel() >> 4, codes.ravel() & 15], -1).ravel()[: N * K]
    values = indexing.unchecked_gather(folding.literal(table), nibbles)
    weight = cast(values * shapes.repeat(scales.ravel(), block_size)[: N * K], x.dtype).reshape(N, K)
    return x @ (weight.T if transB else weight)


@contributed("GatherBlockQuantized")
def low_bit_gather(
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are gathered are dequantized."""
    axis, zero = as_axis(quantize_axis, codes.ndim, "GatherBlockQuantized"), 0
    if not isinstance(codes, Narrow):
        codes, zero = _unpacked(codes, bits), 2 ** (bits - 1)
        zeros = None if zeros is None else _unpacked(zeros, bits)

    def picked(x: Tensor, repeats: int) -> Tensor:
        each = shapes.narrow(shapes.repeat(x, repeats, axis), axis, 0, codes.shape[axis])
        return cast(indexing.gather(each, indices, axis=gather_axis), dtypes.float32)

    steps = picked(codes, 1) - (zero if zeros is None else picked(zeros, block_size))
    return cast(steps * picked(scales, block_size), scales.dtype)
