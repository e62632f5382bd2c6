"""Nodes from before opset 7, as the inputs and attributes that later opsets would give them."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from graphc.onnx import folding
from graphc.tensors import Tensor

FIRST_MODERN_OPSET = 7
# The attributes that `upgraded` takes away. A BatchNormalization with one output, and any Dropout, infers.
_IGNORED = ("consumed_inputs", "output_sequence", "is_test")
ATTRIBUTES = (*_IGNORED, "broadcast", "axis", "paddings", "height_scale", "width_scale")


def _starting_at(x: Tensor, axis: int, rank: int) -> Tensor:
    """Broadcasting used to line the second operand up with an axis that the node named."""
    return x if x.size == 1 else x.reshape(*x.shape, *[1] * (rank - axis % rank - x.ndim))


def upgraded(
    op: str, version: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    inputs = list(inputs)
    attributes = {name: value for name, value in attributes.items() if name not in _IGNORED}
    if "broadcast" in attributes:
        broadcasts, axis = attributes.pop("broadcast"), attributes.pop("axis", None)
        if broadcasts and axis is not None:
            inputs[1] = _starting_at(inputs[1], axis, inputs[0].ndim)
    match op, version:
        case "PRelu", _ if inputs[1].ndim == 1 and inputs[0].ndim > 2:  # a slope for each channel
            inputs[1] = _starting_at(inputs[1], 1, inputs[0].ndim)
        case "AveragePool", 1:
            attributes["count_include_pad"] = 0
        case "Cast", 1:
            attributes["to"] = TensorProto.DataType.Value(attributes["to"])
        case "Concat" | "Split", 1 if attributes["axis"] is None:
            attributes["axis"] = int(op == "Concat")
        case "GRU", 1 if attributes["direction"] == "foward":  # the schema's own default
            attributes["direction"] = "forward"
        case "Pad", 1:
            attributes["pads"] = attributes.pop("paddings")
        case "Split", 1 if attributes["split"] is None:
            del attributes["split"]
        case "Tile", 1:
            x, tiles, axis = inputs
            repeats = [1] * x.ndim
            repeats[int(folding.number(axis, "axis"))] = int(folding.number(tiles, "number of tiles"))
            inputs = [x, repeats]
        case "Upsample", 1:
            attributes["scales"] = [1, 1, attributes.pop("height_scale"), attributes.pop("width_scale")]
    if op == "Split" and len(inputs) > 1:
        attributes.pop("split", None)
    return inputs, attributes
