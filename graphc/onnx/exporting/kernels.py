"""The dtypes that ONNX Runtime's CPU kernels take, and in which of them the others are worked out."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir.dtypes import DType, bfloat16, float32, float64, int32, int64, uint8, uint32, uint64

_FLOATS = (float32, float64)
_SIGNED = (int32, int64, *_FLOATS)
_WIDE = (int32, uint32, int64, uint64, *_FLOATS)

# Narrowest first. An op that is not here takes all that the exporter gives it.
KERNELS: dict[str, tuple[DType, ...]] = {
    name: taken
    for names, taken in {
        "Add Sub Mul Div Mod Max Min Equal Less LessOrEqual MatMul": _WIDE,
        "Neg Abs CumSum ReduceSum TopK ArgMax ArgMin": _SIGNED,
        "Where ReduceMax ReduceMin": (uint8, *_SIGNED),
        "Ceil Floor Round Sqrt Exp Log Sin Cos Tanh Sigmoid Pow IsNaN Relu Clip": _FLOATS,
        "Gemm ReduceMean ReduceProd": _FLOATS,
        "Erf Gelu LeakyRelu Softmax LogSoftmax LayerNormalization BatchNormalization": (float32,),
        "Conv MaxPool AveragePool": (float32,),
        "BitShift": (uint8, uint32, uint64),
        "Expand": tuple(dtype for dtype in dtypes.ALL if dtype != bfloat16),
    }.items()
    for name in names.split()
}


def kernel_dtype(op: str, dtype: DType) -> DType:
    """One that holds every value of `dtype`. Failing that uint64 wraps into int64, which keeps its bits."""
    taken = KERNELS.get(op, dtypes.ALL)
    if dtype in taken:
        return dtype
    alike = (wide for wide in taken if dtypes.is_float(wide) == dtypes.is_float(dtype))
    found = next((wide for wide in alike if dtypes.holds(wide, dtype)), None)
    assert found is not None or dtype == uint64, f"{op} has no kernel for {dtype}"
    return int64 if found is None else found
