"""`quantize`: rounding a model's matrices to small integer codes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from graphc.errors import UsageError
from graphc.ir.control import PLACEHOLDER
from graphc.ir.graph import walk
from graphc.nn.attention import MultiheadAttention
from graphc.nn.basic import Embedding, Linear
from graphc.nn.gptq import Samples, assembled, recording, rounded_rows
from graphc.nn.module import Module
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.nn.recurrent import Recurrent
from graphc.nn.rounding import GROUP_UNIT, SCALE_DTYPES, quantized_rows
from graphc.program.program import Program
from graphc.tensors import Parameter, Tensor
from graphc.tensors.operands import as_int, as_tensor

Model = TypeVar("Model", bound=Module)

_MATRICES = {
    Linear: ("weight",),
    Embedding: ("weight",),
    MultiheadAttention: ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
}


def _quantized(
    name: str,
    weight: Tensor,
    samples: Samples | None,
    bits: int,
    group_size: int | None,
    activation_bits: int | None,
) -> QuantizedWeight:
    values = weight.numpy()
    if samples:
        pieces = rounded_rows(name, values, samples, bits, group_size)
        return assembled(pieces, weight, bits, weight.dtype, activation_bits)
    rows = values.reshape(-1, values.shape[-1])
    result = quantized_rows(
        name, lambda: [rows], values.shape, weight.dtype, bits, group_size, activation_bits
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


def _samples(model: Module, batches: Iterable[Any]) -> dict[Tensor, Samples]:
    """For the float weight of each `Linear` that the model calls."""
    if not isinstance(batches, Iterable) or isinstance(batches, str | bytes | Mapping | np.ndarray | Tensor):
        raise UsageError(f"quantize: calibration is a list of batches, not a {type(batches).__name__}")
    layers = [
        x
        for x in model.modules()
        if isinstance(x, Linear) and type(x).forward is Linear.forward and isinstance(x.weight, Parameter)
    ]
    found: dict[Tensor, Samples] = {}
    for batch in batches:
        with recording(layers) as calls:
            model(
                *(
                    as_tensor(x, "quantize") if isinstance(x, np.ndarray) else x
                    for x in (batch if isinstance(batch, tuple) else (batch,))
                )
            )
        inputs = [
            (x.weight, as_tensor(call[0], "quantize"))
            for x in layers
            for call in calls[x]
            if x.weight.size != 0
        ]
        # Inside a loop's body, a tensor has no value to read.
        inputs = [
            (weight, x) for weight, x in inputs if all(node.op is not PLACEHOLDER for node in walk([x.node]))
        ]
        if not inputs:
            raise UsageError(
                f"quantize: {type(model).__name__} calls no float Linear outside a loop to calibrate"
            )
        for (weight, _), rows in zip(inputs, Program([x.astype("float32") for _, x in inputs], "cpu")()):
            if weight not in found:
                found[weight] = Samples(rows.shape[-1])
            found[weight].add(rows.reshape(-1, rows.shape[-1]))
    if not found:
        raise UsageError("quantize: calibration has no batches")
    return found


def quantize(
    model: Model,
    bits: int = 8,
    *,
    group_size: int | None = None,
    activation_bits: int | None = None,
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Keep the matrices of `model`'s Linear, Embedding, attention and recurrent layers in 8 or 4 bits.

    `group_size` neighbours in a row share a scale: a multiple of 32, by default the whole row in 8 bits and
    32 in 4. Graphs built afterwards dequantize inside their products. Weights that are already quantized
    stay as they are, so parts of a model can be given more bits first. After an error nothing has changed.
    With `activation_bits=8`, layers also round their inputs, and the CPU multiplies in integers.
    `calibration` is batches of sample inputs, each an array or a tuple of the model's arguments.
    `Linear` layers then get the codes that best keep their results on those. It returns the model.
    """
    if not isinstance(model, Module):
        raise UsageError(f"quantize: it takes a gc.nn.Module, not a {type(model).__name__}")
    bits = as_int(bits, "quantize", "bits")
    if bits not in SCALE_DTYPES:
        raise UsageError(f"quantize: bits is 8 or 4, not {bits}")
    if activation_bits not in (None, 8):
        raise UsageError(f"quantize: activation_bits is 8 or None, not {activation_bits!r}")
    if group_size is not None and (
        (group_size := as_int(group_size, "quantize", "group_size")) < 1 or group_size % GROUP_UNIT
    ):
        raise UsageError(f"quantize: group_size is a positive multiple of {GROUP_UNIT}, not {group_size}")
    matrices = _matrices(model)
    if not matrices:
        raise UsageError(
            f"quantize: {type(model).__name__} has no Linear, Embedding, attention or recurrent weights"
        )
    if all(isinstance(weight, QuantizedWeight) for weight in matrices):
        raise UsageError("quantize: the model is already quantized; start again from its float weights")
    samples = {} if calibration is None else _samples(model, calibration)
    model._replace(
        {
            weight: _quantized(name, weight, samples.get(weight), bits, group_size, activation_bits)
            for weight, name in matrices.items()
            if isinstance(weight, Parameter)
        }
    )
    return model
