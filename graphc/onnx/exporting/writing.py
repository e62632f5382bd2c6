"""The file, and the weights beside it where protobuf cannot hold them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper

from graphc.ir.dtypes import Array
from graphc.weights.atomic import replacing

LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the weights' names and shapes
_LARGEST_INLINE = 1024  # shape inference reads small tensors
_PAGE = 4096  # a runtime maps only what starts on one


def _append(tensor: onnx.TensorProto, data: Array, sink: BinaryIO, location: str) -> None:
    sink.write(bytes(-sink.tell() % _PAGE))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": sink.tell(), "length": data.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    sink.write(data.data)


def write(model: onnx.ModelProto, weights: Mapping[str, Array], path: Path, external_data: bool) -> None:
    """Neither file takes its name until both are whole."""
    is_split = external_data or model.ByteSize() + sum(x.nbytes for x in weights.values()) > LARGEST_FILE
    beside = Path(f"{path}.data")
    with ExitStack() as stack:
        draft = stack.enter_context(replacing(path))
        sink = stack.enter_context(stack.enter_context(replacing(beside)).open("wb")) if is_split else None
        for name, array in weights.items():
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=element_type)
            if sink and array.nbytes > _LARGEST_INLINE:
                _append(tensor, np.ravel(array).view(np.uint8), sink, beside.name)
            else:
                tensor.raw_data = array.tobytes()
        draft.write_bytes(model.SerializeToString())
