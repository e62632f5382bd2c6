"""Element types that graphc lacks: floats of under 16 bits, integers of under 8, and strings.

Inside a model their values are held exactly in a wider type, and a string as its place in the model's
vocabulary. Here is the graph code that rounds to such a type, and goes to and from its bits.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.structured import GATHER
from graphc.onnx.folding import literal
from graphc.onnx.registry import chosen
from graphc.tensors import Tensor, maths
from graphc.tensors.encodings import NARROW_DTYPES
from graphc.tensors.operands import apply, as_kind, cast

_ONE, _HALF = 1 << 23, 1 << 22  # of float32's exponent, in its bits


class Narrow(Tensor):
    __slots__ = ("element_type",)
    element_type: int


def narrowed(x: Tensor, element_type: int) -> Narrow:
    result = as_kind(Narrow, x)
    result.element_type = element_type
    return result


def is_text(x: object) -> bool:
    return isinstance(x, Narrow) and x.element_type == TensorProto.STRING


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"number {element_type}"


def numpy_dtype(element_type: int) -> DType:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"the element type {type_name(element_type)} is unknown")
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def is_narrow(element_type: int) -> bool:
    """Whether it is a number type that graphc lacks."""
    return numpy_dtype(element_type).name in NARROW_DTYPES


def limits_of(element_type: int) -> Any:
    dtype = numpy_dtype(element_type)
    limits: Any = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return limits(dtype)


def wider_dtype(element_type: int) -> DType:
    name = type_name(element_type)
    return dtypes.bfloat16 if "float" in name else dtypes.uint8 if "uint" in name else dtypes.int8


def from_bits(bits: Tensor, element_type: int) -> Narrow:
    every = np.arange(2 ** limits_of(element_type).bits, dtype=dtypes.uint8)
    values = every.view(numpy_dtype(element_type)).astype(dtypes.float32).astype(wider_dtype(element_type))
    places = cast(bits & int(every[-1]), dtypes.int64)
    return narrowed(apply(GATHER, literal(values), places, axis=0), element_type)


def _code(value: float, element_type: int) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(value, dtypes.float32).astype(numpy_dtype(element_type)).view(dtypes.uint8))


def _float_bits(x: Tensor, element_type: int, saturate: bool) -> Tensor:
    """Halves round to the even code. Each power of two above the subnormals starts 2 ** nmant codes."""
    own, wide, integer = limits_of(element_type), np.finfo(x.dtype), dtypes.signed(x.dtype)
    bias, largest = wide.maxexp - 1, _code(float(own.max), element_type)
    magnitude = maths.minimum(abs(x), 2 * float(own.max))
    exponent = maths.maximum((maths.bitcast(magnitude, integer) >> wide.nmant) - bias, own.minexp)
    steps = magnitude * maths.bitcast((bias + own.nmant - exponent) << wide.nmant, x.dtype)
    code = ((exponent - own.minexp) << own.nmant) + cast(steps.round(), integer)
    code = maths.where(code > largest, largest if saturate else _code(np.inf, element_type), code)
    is_negative = maths.bitcast(x, integer) < 0
    if _code(-0.0, element_type) == 0:  # the code of -0 stands for NaN
        is_negative &= code != 0
    code = maths.where(is_negative, code | (1 << (own.bits - 1)), code)
    return maths.where(x.isnan(), _code(np.nan, element_type), code)


def _exponent_bits(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """float8e8m0 is float32's exponent alone, with 2 ** -127 where that has its subnormals."""
    bits = cast(maths.bitcast(abs(x), dtypes.int32), dtypes.int64)
    carry = chosen("round_mode", round_mode, {"up": _ONE - 1, "nearest": _HALF, "down": 0})
    code = (maths.where(bits < _ONE, 2 * bits - _ONE, bits) + carry) >> 23
    code = code.clip(0, 254) if saturate else maths.where((bits < _HALF) | (code > 254), 255, code)
    return maths.where(x.isnan(), 255, code)


def _whole(x: Tensor) -> Tensor:
    """Halves go away from 0, as in ONNX Runtime."""
    return maths.where(abs(x) % 1 == 0.5, x + x.sign() / 2, x.round())


def to_bits(x: Tensor, element_type: int, saturate: bool = False, round_mode: str = "up") -> Tensor:
    """The bits of `x` in a narrow type, as uint8. Integers wrap around."""
    if "int" in type_name(element_type):
        x = _whole(cast(x, dtypes.float32)) if dtypes.is_float(x.dtype) else x
        bits = cast(x, dtypes.int64) & (2 ** limits_of(element_type).bits - 1)
    elif element_type == TensorProto.FLOAT8E8M0:
        bits = _exponent_bits(cast(x, dtypes.float32), saturate, round_mode)
    else:
        wide = x if x.dtype == dtypes.float64 else cast(x, dtypes.float32)
        bits = _float_bits(wide, element_type, saturate)
    return cast(bits, dtypes.uint8)


def rounded_to(x: Tensor, element_type: int, saturate: bool, round_mode: str = "up") -> Narrow:
    return from_bits(to_bits(x, element_type, saturate, round_mode), element_type)
