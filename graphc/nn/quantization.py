"""`quantize`: rounding a model's matrices to small integer codes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np

from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.nn.attention import MultiheadAttention
from graphc.nn.basic import Embedding, Linear
from graphc.nn.module import Module
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.nn.recurrent import Recurrent
from graphc.program.program import Program
from graphc.symbolic import ceil_div
from graphc.tensors import Parameter, Tensor, creation, maths
from graphc.tensors.indexing import take_along_axis
from graphc.tensors.operands import as_int, leaf_of
from graphc.tensors.storage import Contents, Deferred

Model = TypeVar("Model", bound=Module)

_MATRICES = {
    Linear: ("weight",),
    Embedding: ("weight",),
    MultiheadAttention: ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
}
_GROUP_UNIT = 32
# Small groups have many scales. bfloat16 halves them and keeps float32's range.
_SCALE_DTYPES = {4: dtypes.bfloat16, 8: dtypes.float32}
# Where a group's largest weight is tried, in steps beyond the lowest code.
_OVERSHOOTS = np.arange(-7, 9, dtype=np.float32) / 5


def _steps(values: Tensor, bits: int) -> Tensor:
    """The nearest codes, counted from the middle one."""
    return maths.clip(maths.round(values), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_scales(groups: Tensor, bits: int) -> Tensor:
    """For each row, of several roundings with their least-squares scales, the one with the least error.

    An error counts by its weight's magnitude. Plain squares clip the large weights, and those matter most.
    """
    # There is one more code below the middle than above it, so the largest weight goes on that side.
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    peak = maths.where(high > -low, -high, -low)
    unit = (groups / maths.where(peak == 0, 1, peak))[:, None]
    steps = _steps(unit * (2 ** (bits - 1) + _OVERSHOOTS)[:, None], bits)
    overlap = (abs(unit) * steps * unit).sum(-1)
    scales = overlap / maths.maximum((abs(unit) * steps * steps).sum(-1), 1)
    return peak * take_along_axis(scales, (scales * overlap).argmax(-1, keepdims=True))


@cache
def _scaler(bits: int) -> Program:
    groups = creation.input("groups", ("count", "size"))
    return Program(_best_scales(groups, bits).astype(_SCALE_DTYPES[bits]), "cpu")


@cache
def _rounder(bits: int) -> Program:
    groups, scales = (
        creation.input("groups", ("count", "size")),
        creation.input("scales", ("count", 1), _SCALE_DTYPES[bits]),
    )
    steps = _steps(maths.where(scales == 0, 0, groups / scales), bits)
    return Program((steps + 2 ** (bits - 1)).astype(dtypes.uint8), "cpu")


def quantized_rows(
    name: str,
    chunks: Callable[[], Iterable[Array]],
    shape: tuple[int, ...],
    dtype: DType,
    bits: int,
    group_size: int | None,
    activation_bits: int | None,
) -> QuantizedWeight:
    """Of the rows that `chunks` gives, as often as it is called. Codes are made when they are needed."""
    (*rows, width), group_size = shape, group_size or (_GROUP_UNIT if bits == 4 else None)
    group = min(group_size, ceil_div(width, _GROUP_UNIT) * _GROUP_UNIT) if group_size else width

    def groups() -> Iterator[Array]:
        for chunk in chunks():
            values = dtypes.convert(chunk, dtypes.float32)
            if not np.isfinite(values).all():
                raise UsageError(f"quantize: '{name}' holds NaN or infinity, which no code stands for")
            yield (np.pad(values, [(0, 0), (0, -width % group)]) if width % group else values).reshape(
                -1, group
            )

    scales = np.concatenate([_scaler(bits)(groups=values) for values in groups()])
    packed = (*rows, ceil_div(width, group) * group * bits // 8)

    def make_codes() -> Array:
        codes, done = np.empty((len(scales), group * bits // 8), dtypes.uint8), 0
        for values in groups():
            own = slice(done, done := done + len(values))
            found = _rounder(bits)(groups=values, scales=scales[own])
            codes[own] = found[:, 0::2] | found[:, 1::2] << 4 if bits == 4 else found
        return codes.reshape(packed)

    leaves = (
        leaf_of(Contents(x)) for x in (Deferred(packed, dtypes.uint8, make_codes), scales.reshape(*rows, -1))
    )
    return QuantizedWeight(next(leaves), next(leaves), bits, width, dtype, activation_bits)


def _quantized(name: str, weight: Tensor, *options: Any) -> QuantizedWeight:
    values = weight.numpy()
    result = quantized_rows(
        name, lambda: [values.reshape(-1, values.shape[-1])], values.shape, weight.dtype, *options
    )
    result.codes.set(result.codes.numpy())  # so that the floats can go
    return result


def _matrix_names(module: Module) -> list[str]:
    if isinstance(module, Recurrent):
        return [name for name in vars(module) if name.startswith("weight_")]
    return [name for kind, names in _MATRICES.items() if isinstance(module, kind) for name in names]


def _matrices(model: Module) -> dict[Tensor, str]:
    """The weights of the layers that can be quantized, each under its first name."""
    found: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        for name in _matrix_names(module):
            weight = getattr(module, name, None)
            if isinstance(weight, Parameter | QuantizedWeight) and weight.ndim >= 2 and weight.size != 0:
                found.setdefault(weight, f"{prefix}.{name}".lstrip("."))
    return found


def quantize(
    model: Model, bits: int = 8, *, group_size: int | None = None, activation_bits: int | None = None
) -> Model:
    """Keep the matrices of `model`'s Linear, Embedding, attention and recurrent layers in 8 or 4 bits.

    `group_size` neighbours in a row share a scale: a multiple of 32, by default the whole row in 8 bits and
    32 in 4. Graphs built afterwards dequantize inside their products. Weights that are already quantized
    stay as they are, so parts of a model can be given more bits first. After an error nothing has changed.
    With `activation_bits=8`, layers also round their inputs, and the CPU multiplies in integers.
    It returns the model.
    """
    if not isinstance(model, Module):
        raise UsageError(f"quantize: it takes a gc.nn.Module, not a {type(model).__name__}")
    bits = as_int(bits, "quantize", "bits")
    if bits not in _SCALE_DTYPES:
        raise UsageError(f"quantize: bits is 8 or 4, not {bits}")
    if activation_bits not in (None, 8):
        raise UsageError(f"quantize: activation_bits is 8 or None, not {activation_bits!r}")
    if group_size is not None and (
        (group_size := as_int(group_size, "quantize", "group_size")) < 1 or group_size % _GROUP_UNIT
    ):
        raise UsageError(f"quantize: group_size is a positive multiple of {_GROUP_UNIT}, not {group_size}")
    matrices = _matrices(model)
    if not matrices:
        raise UsageError(
            f"quantize: {type(model).__name__} has no Linear, Embedding, attention or recurrent weights"
        )
    if all(isinstance(weight, QuantizedWeight) for weight in matrices):
        raise UsageError("quantize: the model is already quantized; start again from its float weights")
    model._replace(
        {
            weight: _quantized(name, weight, bits, group_size, activation_bits)
            for weight, name in matrices.items()
            if isinstance(weight, Parameter)
        }
    )
    return model
