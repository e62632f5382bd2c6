"""From a file to a checked `ModelProto`, and from its tensors to graphc's."""

from __future__ import annotations

import math
import os
from pathlib import Path

import ml_dtypes
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from graphc.errors import FormatError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.onnx.folding import literal
from graphc.onnx.model import UnsupportedError
from graphc.tensors import Tensor, creation

NEWEST_OPSET = 29
_LARGEST_FILE = 2**31  # protobuf's limit; larger models keep their weights in external data
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; fetch that with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, such as torch.save writes; gc.from_torch takes a PyTorch module",
    **{bytes([0x80, protocol]): "it is a pickle, not an ONNX model" for protocol in range(2, 6)},
    b"GGUF": "it is a GGUF file, not an ONNX model",
    b"\x93NUMPY": "it is a NumPy .npy file, not an ONNX model",
    b"\x89HDF": "it is an HDF5 file, not an ONNX model",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


class Narrow(Tensor):
    """Values of a type that graphc lacks, such as int4 or float8, held exactly in a wider one."""

    __slots__ = ("element_type",)
    element_type: int


def narrowed(x: Tensor, element_type: int) -> Narrow:
    result = object.__new__(Narrow)
    result.node, result.element_type = x.node, element_type
    return result


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"number {element_type}"


def numpy_dtype(element_type: int) -> DType:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"the element type {type_name(element_type)} is unknown")
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def dtype_of(element_type: int) -> DType:
    if numpy_dtype(element_type) not in dtypes.ALL:
        raise UnsupportedError(f"graphc has no {type_name(element_type)} type")
    return dtypes.as_dtype(numpy_dtype(element_type))


def element_type_of(x: Tensor) -> int:
    return x.element_type if isinstance(x, Narrow) else onnx.helper.np_dtype_to_tensor_dtype(x.dtype)


def bits_of(element_type: int) -> int:
    name, dtype = type_name(element_type), numpy_dtype(element_type)
    if dtype in dtypes.ALL or not ("int" in name or "float" in name):
        return 8 * dtype_of(element_type).itemsize
    return int(ml_dtypes.iinfo(dtype).bits if "int" in name else ml_dtypes.finfo(dtype).bits)


def _what_is_wrong(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if data[8:10] == b'{"':
        return "it is a safetensors file, not an ONNX model; see gc.load_weights and gc.load"
    if data[0] == 0x08:  # the tag of a model's first field
        return f"the file is truncated or damaged: it has {len(data):,} bytes"
    others = (what for magic, what in _OTHER_FORMATS.items() if data.startswith(magic))
    return next(others, "it is not an ONNX model")


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}


class Source:
    """A model, with the name that messages call it by and the folder that holds its external data."""

    def __init__(self, source: object) -> None:
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.name = str(self._path or "the ONNX model")
        if self._path:
            if self._path.is_dir():
                raise FormatError(f"{self.name}: it is a folder; give the path of the .onnx file in it")
            with self._path.open("rb") as stream:
                source = stream.read(64 if self._path.stat().st_size >= _LARGEST_FILE else -1)
        if isinstance(source, bytes):
            source = self._parsed(source)
        if not isinstance(source, onnx.ModelProto):
            raise UsageError(f"load: it takes a path, bytes or a ModelProto, not a {type(source).__name__}")
        self.model = source
        for what, found, newest in (
            ("format version", source.ir_version, onnx.IR_VERSION),
            ("opset", opsets_of(source).get("", 0), min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)),
        ):
            if found > newest:
                raise UnsupportedError(
                    f"{self.name}: its {what}, {found}, is newer than {newest}, the newest version that can "
                    "be read here; upgrade onnx and graphc, or export the model for an older opset"
                )

    def _parsed(self, data: bytes) -> onnx.ModelProto:
        try:
            model = onnx.ModelProto.FromString(data)
            # A file that is cut between two fields still parses. The opsets come after the graph.
            if model.graph.output and model.opset_import:
                return model
        except DecodeError:
            pass
        raise FormatError(f"{self.name}: {_what_is_wrong(data)}")

    def _external_path(self, location: str, what: str) -> Path:
        if self._path is None:
            raise FormatError(f"{what} is in the external file {location!r}; load the model by its path")
        # A model hub's cache links each of a model's files into one folder of blobs.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        path = Path(os.path.realpath(self._path.parent / location.replace("\0", "?")))
        strays = Path(location).is_absolute() or ".." in Path(location).parts
        if strays or not (path.is_relative_to(folders[0]) or path.parent == folders[1]):
            raise FormatError(f"{what} is in {location!r}, which is outside the model's folder")
        if not os.path.isfile(path):
            raise FormatError(f"{what} is in the external file {location!r}, which is missing")
        return path

    def _external(self, proto: TensorProto, size: int, what: str) -> bytes:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        path = self._external_path(location, what)
        if not offset.isdecimal() or entries.get("length", "0") not in ("0", str(size)):
            raise FormatError(f"{what} takes {size:,} bytes, which does not fit its entry {entries}")
        with path.open("rb") as stream:
            if stream.read(32).startswith(pointer := b"version https://git-lfs"):
                raise FormatError(f"{what} is in {location!r}, but {_OTHER_FORMATS[pointer]}")
            if int(offset) + size > path.stat().st_size:
                raise FormatError(
                    f"{what} ends at byte {int(offset) + size:,} of {location!r}, "
                    f"but that file is truncated: it has {path.stat().st_size:,} bytes"
                )
            stream.seek(int(offset))
            return stream.read(size)

    def array(self, proto: TensorProto) -> Array:
        """Nothing is allocated until the data is known to be there."""
        what, shape = f"{self.name}: the tensor {proto.name!r}", tuple(proto.dims)
        size = -(-math.prod(shape) * bits_of(proto.data_type) // 8)
        if min(shape, default=0) < 0:
            raise FormatError(f"{what} has a negative size in its shape {shape}")
        if proto.data_location == TensorProto.EXTERNAL:
            data = self._external(proto, size, what)
            proto = TensorProto(data_type=proto.data_type, dims=shape, raw_data=data)
        try:
            if bits_of(proto.data_type) >= 8 or size <= max(len(proto.raw_data), len(proto.int32_data)):
                return onnx.numpy_helper.to_array(proto)
        except ValueError:
            pass
        raise FormatError(f"{what} is damaged: its data does not fill the shape {shape} that it claims")

    def tensor(self, proto: TensorProto | onnx.SparseTensorProto) -> Tensor:
        if isinstance(proto, onnx.SparseTensorProto):
            values, at, shape = self.tensor(proto.values), self.tensor(proto.indices), tuple(proto.dims)
            dense = creation.zeros(shape, values.dtype)
            return (
                (dense.ravel().at[at] if at.ndim == 1 else dense.at[tuple(at.T)]).set(values).reshape(shape)
            )
        array = self.array(proto)
        if array.dtype in dtypes.ALL:
            return literal(array)
        name = type_name(proto.data_type)
        wide = dtypes.bfloat16 if "float" in name else dtypes.uint8 if "uint" in name else dtypes.int8
        return narrowed(literal(array.astype(dtypes.float32).astype(wide)), proto.data_type)
