"""A model's files, with the large initializers' data apart from the rest. This needs no onnx package.

Protobuf would copy each weight three times on its way to an array. Here it is read straight into one.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from io import BufferedIOBase, BytesIO
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphc.backends import host_memory
from graphc.errors import FormatError
from graphc.ir.dtypes import Array
from graphc.weights import foreign

_LARGEST_FILE = 2**31  # protobuf's limit; larger models keep their weights in external data
_LEAST_APART = 2**14  # bytes
# Protobuf's wire types, and the tags of `ModelProto.graph`, `GraphProto.initializer`, `TensorProto.raw_data`.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | _DELIMITED for number in (7, 5, 9))


class External(NamedTuple):
    """Where a tensor's bytes lie in a file beside the model."""

    location: str
    offset: int
    size: int


class _Irregular(Exception):
    """No writer makes such bytes, so protobuf shall judge them."""


def _read_varint(stream: BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise _Irregular


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(tag: int, payload: bytes) -> bytes:
    return _varint(tag) + (_varint(len(payload)) if tag & 7 == _DELIMITED else b"") + payload


def _filled(data: Array, stream: BufferedIOBase, what: str) -> Array:
    if stream.readinto(data.data) != len(data):
        raise FormatError(f"{what} is in a file that was cut short while it was read")
    return data


class _Splitter:
    def __init__(self, stream: BufferedIOBase, name: str) -> None:
        self._stream, self._what, self._numbers = stream, f"{name}: a weight", count()
        self.data: dict[int, Array] = {}

    def _fields(self, size: int) -> Iterator[tuple[int, int]]:
        """Each one's tag, and its value if it is a varint. Else its size, and the caller reads its bytes."""
        end = self._stream.tell() + size
        while self._stream.tell() < end:
            tag = _read_varint(self._stream)
            value = (
                _read_varint(self._stream) if tag & 7 in (_VARINT, _DELIMITED) else _FIXED_BYTES.get(tag & 7)
            )
            if value is None or self._stream.tell() + (value if tag & 7 else 0) > end:
                raise _Irregular
            yield tag, value

    def _copied(self, tag: int, value: int) -> bytes:
        if tag & 7 == _VARINT:
            return _varint(tag) + _varint(value)
        return _field(tag, self._stream.read(value))

    def model(self, size: int) -> bytes:
        return b"".join(
            _field(tag, self._graph(value)) if tag == _GRAPH else self._copied(tag, value)
            for tag, value in self._fields(size)
        )

    def _graph(self, size: int) -> bytes:
        return b"".join(
            _field(tag, self._initializer(value)) if tag == _INITIALIZER else self._copied(tag, value)
            for tag, value in self._fields(size)
        )

    def _initializer(self, size: int) -> bytes:
        number, kept = next(self._numbers), []
        for tag, value in self._fields(size):
            if tag == _RAW_DATA and number in self.data:
                raise _Irregular
            if tag == _RAW_DATA and value >= _LEAST_APART:
                self.data[number] = _filled(host_memory.lasting(value, self._what), self._stream, self._what)
            else:
                kept.append(self._copied(tag, value))
        return b"".join(kept)


class ModelFile:
    """A model as it was when this was made, from its path or its bytes.

    `structure` is a `ModelProto`'s bytes. `data` has those that it lacks, by their initializers' numbers.
    """

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        self.path = None if isinstance(source, bytes) else Path(source)
        self.name = str(self.path or "the ONNX model")
        self.data: dict[int, Array] = {}
        self.externals: dict[int, External] = {}  # where those of `data` came from that the file lacks
        self.externals_read: list[External] = []  # each time, by anyone
        if isinstance(source, bytes):
            self._read(BytesIO(source), len(source))
        elif os.path.isdir(source):
            raise FormatError(f"{self.name}: it is a folder; give the path of the .onnx file in it")
        else:
            with open(source, "rb") as stream:
                self._read(stream, os.fstat(stream.fileno()).st_size)

    def _read(self, stream: BufferedIOBase, size: int) -> None:
        self.size = size
        if _LEAST_APART <= size < _LARGEST_FILE:
            with suppress(_Irregular):
                splitter = _Splitter(stream, self.name)
                self.structure, self.data = splitter.model(size), splitter.data
                return
            stream.seek(0)
        self.structure = stream.read(-1 if size < _LARGEST_FILE else foreign.START_BYTES)

    @contextmanager
    def opened(self, external: External, what: str) -> Iterator[BufferedIOBase]:
        """At the first of a tensor's bytes, which are all there."""
        what = f"{what} is in the external file {external.location!r}"
        if self.path is None:
            raise FormatError(f"{what}; load the model by its path")
        path, end = (
            foreign.beside(self.path, external.location, "external data"),
            external.offset + external.size,
        )
        if not os.path.isfile(path):
            raise FormatError(f"{what}, which is missing")
        start, held = foreign.start_of(path), path.stat().st_size
        if end > held or start.startswith(b"version https://git-lfs"):
            short = f"it is truncated: it has {held:,} bytes, and the tensor ends at {end:,}"
            raise FormatError(f"{what}, but {foreign.mistaken_for(start, 'tensor data') or short}")
        with path.open("rb") as stream:
            self.externals_read.append(external)
            stream.seek(external.offset)
            yield stream

    def external_data(self, number: int, external: External, what: str) -> Array:
        """An initializer's bytes, which join `data` when they are first asked for."""
        if number not in self.externals:
            with self.opened(external, what) as stream:
                host_memory.require(external.size, what)
                self.data[number] = _filled(np.empty(external.size, np.uint8), stream, what)
            self.externals[number] = external
        return self.data[number]

    def without_data(self) -> ModelFile:
        """For one that lives on, to read external data from."""
        rest = copy(self)
        rest.structure, rest.data, rest.externals = b"", {}, {}
        return rest
