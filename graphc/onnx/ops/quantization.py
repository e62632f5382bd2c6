"""Quantized weights and activations."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.sources import value_of
from graphc.nn.rounding import packed
from graphc.onnx import folding
from graphc.onnx.narrow import Narrow, is_narrow, narrowed, numpy_dtype, rounded_to, type_name
from graphc.onnx.ops.windows import PLACEMENT, convolve
from graphc.onnx.reading import bits_of, dtype_or, element_type_of
from graphc.onnx.registry import Call, op
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, creation, maths, quantized, shapes
from graphc.tensors.operands import as_axis, cast
from graphc.tensors.shapes import along


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, ready to broadcast: for all of `x`, for each place on an axis, or by blocks."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = as_axis(axis, x.ndim, "the scale")
    if not block_size:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    return shapes.repeat(parameter, block_size, axis)[(slice(None),) * axis + (slice(x.shape[axis]),)]


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = cast(x, dtypes.float32 if dtypes.is_float(x.dtype) else dtypes.int32)
    if zero is not None and dtypes.is_integer(x.dtype) and (known := folding.fixed(zero)) is not None:
        zero = zero if known.any() else None  # then the codes fit the narrowest products
    return wide if zero is None else wide - cast(spread(zero, x, axis, block_size), wide.dtype)


def _inner_axis(scale: Tensor, axis: int, block_size: int, call: Call) -> int | None:
    """The axis of a weight matrix that its readers sum over, if all are products and the groups fit."""
    found = set()
    for reader in call.readers[call.outputs[0]]:
        is_turned = any(item.name == "transB" and item.i for item in reader.attribute)
        is_product = reader.op_type in ("MatMul", "Gemm") and reader.input[1] == call.outputs[0]
        found.add(1 if reader.op_type == "Transpose" else int(is_turned) if is_product else None)
    inner = found.pop() if len(found) == 1 else None
    return inner if scale.size == 1 or inner == (axis % 2 if block_size else 1 - axis % 2) else None


def _as_product_weight(
    x: Tensor, scale: Tensor, zero: Tensor | None, inner: int, block_size: int, dtype: DType
) -> Tensor | None:
    """A constant matrix in the form that products dequantize as they go: rows of unsigned, packed codes."""
    bits, codes, scales = bits_of(element_type_of(x)), folding.fixed(x), folding.fixed(scale)
    zeros = np.zeros(()) if zero is None else folding.fixed(zero)
    if (
        codes is None
        or scales is None
        or zeros is None
        or bits not in (4, 8)
        or not dtypes.is_integer(x.dtype)
    ):
        return None
    codes, scales, zeros = (part.T if inner == 0 else part for part in (codes, scales, zeros))
    (rows, size), middle = codes.shape, 2 ** (bits - 1)
    group = block_size or size + size % 2 * (bits == 4)
    if not codes.size or group * bits % 8:
        return None
    shift, groups = middle * (x.dtype == dtypes.int8), ceil_div(size, group)
    codes = np.pad(codes.view(np.uint8) + np.uint8(shift), [(0, 0), (0, groups * group - size)])
    scales, zeros = (
        np.broadcast_to(part[:, None] if part.ndim == 1 else part, (rows, groups)) for part in (scales, zeros)
    )
    zeros = (zeros.astype(np.int32) + shift).astype(np.uint8)
    weight = quantized.dequantize(
        packed(codes, bits),
        creation.tensor(scales),
        None if (zeros == middle).all() else zeros,
        bits=bits,
        size=size,
        dtype=dtype,
    )
    return weight.T if inner == 0 else weight


@op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    call: Call,
) -> Tensor:
    dtype = dtype_or(output_dtype, scale.dtype)
    inner = _inner_axis(scale, axis, block_size, call) if x.ndim == 2 else None
    weight = None if inner is None else _as_product_weight(x, scale, zero, inner, block_size, dtype)
    if weight is not None:
        return weight
    steps = cast(_centred(x, zero, axis, block_size), dtypes.float32)
    return cast(steps * cast(spread(scale, x, axis, block_size), dtypes.float32), dtype)


def _rounded(steps: Tensor, zero: Tensor | int, element_type: int, saturate: bool = True) -> Tensor:
    name = type_name(element_type)
    if "float" in name and is_narrow(element_type):
        steps = cast(steps, dtypes.float32)
        # Adding a zero point of 0 would lose the sign of -0, which the 8-bit floats keep.
        return rounded_to(steps if bits_of(element_type) == 8 else steps + zero, element_type, saturate)
    if "int" not in name:
        raise UnsupportedError(f"it cannot quantize to {name}")
    codes, dtype = cast(steps.round(), dtypes.float32), numpy_dtype(element_type)
    if (value_of(zero.node) if isinstance(zero, Tensor) else zero) != 0:
        codes += zero
    if dtype in dtypes.ALL:
        return codes.astype(dtype)  # it saturates
    count, is_unsigned = 2 ** bits_of(element_type), name.startswith("u")
    low = 0 if is_unsigned else -count // 2
    return narrowed(codes.clip(low, low + count - 1).astype("uint8" if is_unsigned else "int8"), element_type)


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_or(precision, x.dtype if isinstance(scale, Narrow) else scale.dtype)
    steps = cast(x, dtype) / cast(spread(scale, x, axis, block_size), dtype)
    if zero is None:
        return _rounded(steps, 0, output_dtype or TensorProto.UINT8, bool(saturate))
    return _rounded(steps, spread(zero, x, axis, block_size), element_type_of(zero), bool(saturate))


@op("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = maths.minimum(x.min(), 0), maths.maximum(x.max(), 0)
    scale = maths.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, 0, TensorProto.UINT8)
    return quantize(x, scale, zero), scale, zero


@op("MatMulInteger")
def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@op("ConvInteger", also=PLACEMENT)
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int,
    **placement: Any,
) -> Tensor:
    return convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), group=group, **placement)


def _requantized(totals: Tensor, left: Tensor, right: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    left, right, scale = (cast(part, dtypes.float32) for part in (left, right, spread(scale, totals, -2)))
    return _rounded(totals * (left * right / scale), spread(zero, totals, -2), element_type_of(zero))


@op("QLinearMatMul")
def quantized_product(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    totals = integer_product(a, b, a_zero, b_zero)
    return _requantized(totals, spread(a_scale, a, -2), spread(b_scale, b, -1), scale, zero)


@op("QLinearConv", also=PLACEMENT)
def quantized_convolution(*inputs: Tensor, group: int, **placement: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    totals = convolve(
        _centred(x, x_zero, 1), _centred(weight, weight_zero, 0), *bias, group=group, **placement
    )
    return _requantized(totals, x_scale, spread(weight_scale, totals, 1), scale, zero)
