"""From a file to a checked `ModelProto`, and from its tensors to graphc's."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto

from graphc.backends import host_memory
from graphc.errors import FormatError, UsageError
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.onnx.files import External, ModelFile
from graphc.onnx.folding import literal
from graphc.onnx.narrow import Narrow, is_narrow, limits_of, narrowed, numpy_dtype, type_name, wider_dtype
from graphc.tensors import Tensor, creation
from graphc.weights import foreign

NEWEST_OPSET = 29
_READ_AT_ONCE = 2**18  # elements


def dtype_of(element_type: int) -> DType:
    if numpy_dtype(element_type) not in dtypes.ALL:
        is_complex = numpy_dtype(element_type) in dtypes.COMPLEX
        raise UnsupportedError(
            f"{'an import' if is_complex else 'graphc'} has no {type_name(element_type)} type"
        )
    return dtypes.as_dtype(numpy_dtype(element_type))


def dtype_or(element_type: int | None, default: DType) -> DType:
    """For an attribute that may be left out, or be 0."""
    return dtype_of(element_type) if element_type else default


def element_type_of(x: Tensor) -> int:
    return x.element_type if isinstance(x, Narrow) else onnx.helper.np_dtype_to_tensor_dtype(x.dtype)


def bits_of(element_type: int) -> int:
    return (
        int(limits_of(element_type).bits) if is_narrow(element_type) else 8 * dtype_of(element_type).itemsize
    )


def _bytes_of(count: int, element_type: int) -> int:
    return -(-count * bits_of(element_type) // 8)


def _held_as(element_type: int) -> DType:
    """Its own dtype, or a wider one if graphc lacks that."""
    return wider_dtype(element_type) if is_narrow(element_type) else dtype_of(element_type)


def _decoded(proto: TensorProto) -> Array:
    array = onnx.numpy_helper.to_array(proto)
    return (array if array.dtype in dtypes.ALL else array.astype(dtypes.float32)).astype(
        _held_as(proto.data_type)
    )


def _place_of(proto: TensorProto, size: int, what: str) -> External:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location, offset = str(entries.get("location", "")), entries.get("offset", "0")
    if not re.fullmatch("[0-9]{1,19}", str(offset)) or entries.get("length", "0") not in ("0", str(size)):
        raise FormatError(
            f"{what} is in the external file {location!r}, but its entry {entries} does not fit the "
            f"{size:,} bytes of its shape"
        )
    return External(location, int(offset), size)


def _unfilled(proto: TensorProto, what: str) -> FormatError:
    return FormatError(
        f"{what} is damaged: its data does not fill the shape {tuple(proto.dims)} that it claims"
    )


def _what_is_wrong(start: bytes, size: int) -> str:
    if other := foreign.mistaken_for(start, "an ONNX model"):
        return other
    if start[0] != 0x08:  # the tag of a model's first field
        return "it is not an ONNX model"
    return f"the file is truncated or damaged: it has {size:,} bytes"


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}


def _strings_in(message: Any) -> Iterator[bytes]:
    """Of its string tensors and its attributes, at any depth."""
    if isinstance(message, TensorProto):
        yield from message.string_data
        return
    if isinstance(message, onnx.AttributeProto):
        yield from (message.s, *message.strings)
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _strings_in(part)


class Source:
    """A model, with the name that messages call it by. Its `file` holds the data that `model` lacks."""

    def __init__(self, source: object) -> None:
        if not isinstance(source, str | os.PathLike | bytes | ModelFile | onnx.ModelProto):
            raise UsageError(f"load: it takes a path, bytes or a ModelProto, not a {type(source).__name__}")
        given = b"" if isinstance(source, onnx.ModelProto) else source
        self.file = given if isinstance(given, ModelFile) else ModelFile(given)
        self.name = self.file.name
        self.model = source if isinstance(source, onnx.ModelProto) else self._parsed()
        for what, found, newest in (
            ("format version", self.model.ir_version, onnx.IR_VERSION),
            ("opset", opsets_of(self.model).get("", 0), min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)),
        ):
            if found > newest:
                raise UnsupportedError(
                    f"{self.name}: its {what}, {found}, is newer than {newest}, the newest version that can "
                    "be read here; upgrade onnx and graphc, or export the model for an older opset"
                )

    def _parsed(self) -> onnx.ModelProto:
        try:
            model: onnx.ModelProto = onnx.ModelProto.FromString(self.file.structure)
            # A file that is cut between two fields still parses. The opsets come after the graph.
            if model.graph.output and model.opset_import:
                return model
        except DecodeError:
            pass
        raise FormatError(f"{self.name}: {_what_is_wrong(self.file.structure, self.file.size)}")

    def _measured(self, proto: TensorProto) -> tuple[str, int]:
        """What messages call it, and the bytes that its shape takes in a file."""
        what, shape = f"{self.name}: the tensor {proto.name!r}", tuple(proto.dims)
        size = _bytes_of(math.prod(shape), proto.data_type)
        if min(shape, default=0) < 0:
            raise FormatError(f"{what} has a negative size in its shape {shape}")
        return what, size

    def _external(self, proto: TensorProto, size: int, what: str) -> Array:
        count, dtype = math.prod(proto.dims), _held_as(proto.data_type)
        with self.file.opened(_place_of(proto, size, what), what) as stream:
            host_memory.require(count * dtype.itemsize, f"the tensor {proto.name!r}")
            array = np.empty(count, dtype)
            # Decoding makes copies, so it gets a piece at a time.
            for first in range(0, count, _READ_AT_ONCE):
                length = min(_READ_AT_ONCE, count - first)
                data = stream.read(_bytes_of(length, proto.data_type))
                piece = TensorProto(data_type=proto.data_type, dims=[length], raw_data=data)
                array[first : first + length] = _decoded(piece)
        return array.reshape(proto.dims)

    def array(self, proto: TensorProto) -> Array:
        """A new array. Nothing is allocated until the data is known to be there."""
        what, size = self._measured(proto)
        if proto.data_location == TensorProto.EXTERNAL:
            return self._external(proto, size, what)
        try:
            if bits_of(proto.data_type) >= 8 or size <= max(len(proto.raw_data), len(proto.int32_data)):
                return _decoded(proto)
        except ValueError:
            pass
        raise _unfilled(proto, what)

    def initializer(self, number: int) -> Tensor:
        """One of the main graph's, of a type that graphc has. Where the `file` holds it, that is no copy."""
        proto = self.model.graph.initializer[number]
        what, size = self._measured(proto)
        if proto.data_location == TensorProto.EXTERNAL:
            data = self.file.external_data(number, _place_of(proto, size, what), what)
        elif number in self.file.data:
            data = self.file.data[number]
        else:
            return self.tensor(proto)
        if len(data) != size:
            raise _unfilled(proto, what)
        return literal(data.view(dtype_of(proto.data_type)).reshape(proto.dims), copy=False)

    def whole_initializer(self, number: int) -> TensorProto:
        """With its data back in it."""
        proto: TensorProto = self.model.graph.initializer[number]
        if number in self.file.data:
            proto.raw_data = self.file.data[number].tobytes()
        return proto

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """A code for each string in the model, and for each that `strings` has been given since."""
        words = dict.fromkeys(word.decode(errors="replace") for word in _strings_in(self.model))
        return {word: code for code, word in enumerate(words)}

    def strings(self, words: Iterable[str]) -> Narrow:
        codes = [self.vocabulary.setdefault(word, len(self.vocabulary)) for word in words]
        return narrowed(literal(np.array(codes, dtypes.int64)), TensorProto.STRING)

    def _text(self, proto: TensorProto) -> Narrow:
        if min(proto.dims, default=0) < 0 or len(proto.string_data) != math.prod(proto.dims):
            raise FormatError(
                f"{self.name}: the tensor {proto.name!r} is damaged: its strings do not fill it"
            )
        codes = self.strings(word.decode(errors="replace") for word in proto.string_data)
        return narrowed(codes.reshape(tuple(proto.dims)), TensorProto.STRING)

    def tensor(self, proto: TensorProto | onnx.SparseTensorProto) -> Tensor:
        if isinstance(proto, onnx.SparseTensorProto):
            values, at, shape = self.tensor(proto.values), self.tensor(proto.indices), tuple(proto.dims)
            dense = creation.zeros(shape, values.dtype)
            return (
                (dense.ravel().at[at] if at.ndim == 1 else dense.at[tuple(at.T)]).set(values).reshape(shape)
            )
        if proto.data_type == TensorProto.STRING:
            return self._text(proto)
        result = literal(self.array(proto), copy=False)
        return result if numpy_dtype(proto.data_type) in dtypes.ALL else narrowed(result, proto.data_type)
