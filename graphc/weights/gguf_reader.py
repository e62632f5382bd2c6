"""The gguf package's reader, made to check each size before it trusts it, and to leave arrays in the file.

As it comes, it loops over any count, and keeps two NumPy views for each token of a vocabulary.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.tensors.blocks import FORMATS

_FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")
# Each is far above what published models have, and is read within a second or two.
_MOST_KEYS, _MOST_TENSORS, _MOST_STRINGS, _MOST_AXES = 1 << 14, 1 << 16, 1 << 22, 8
_LONGEST_HEADER = 1 << 28


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"its header claims {count:,} {what}, which is absurd")


def _strings(packed: memoryview) -> Iterator[str]:
    end = 0
    while end < len(packed):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(packed, end)[0]
        yield str(packed[start:end], "utf-8", "replace")


def value_of(field: ReaderField) -> Any:
    """A number, a string, or a list of either."""
    is_list, part = field.types[0] == GGUFValueType.ARRAY, field.parts[-1]
    if field.types[-1] == GGUFValueType.STRING:
        return list(_strings(part.data)) if is_list else str(part.data, "utf-8", "replace")
    return part.tolist() if is_list else part.item()


class Reader(GGUFReader):
    """It raises ValueError. `arrays` has floats, or the bytes of blocks and the name of their format."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[str, tuple[Array, str | None]] = {}
        self._string_count = 0
        super().__init__(path)

    def _check_end(self, end: int, what: str) -> None:
        if end > len(self.data):
            raise ValueError(
                f"the file is truncated or damaged: it has {len(self.data):,} bytes, and {what} needs {end:,}"
            )

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if self.byte_order != "I":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        end = offset + int(count) * np.dtype(dtype).itemsize
        self._check_end(end, "its header")
        _check_count(end, _LONGEST_HEADER, "bytes")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _end_of_strings(self, end: int, count: int) -> int:
        self._string_count += count
        _check_count(self._string_count, _MOST_STRINGS, "strings")
        data, last = self.data.data, len(self.data) - _LENGTH.size
        for _ in range(count):
            if end > last:
                return end + _LENGTH.size
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return end

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has nested arrays, which no model has")
        if kind == GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._end_of_strings(start, count) - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]

    def _push_field(self, field: ReaderField, skip_sum: bool = False) -> int:
        if field.name in self.fields:
            raise ValueError(f"its header has the key {field.name!r:.80} twice")
        return super()._push_field(field, skip_sum)

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count(int(count), _MOST_KEYS, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _check_count(int(count), _MOST_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _mapped(self, name: str, shape: list[int], number: int, start: int) -> tuple[Array, str | None]:
        kind = _TYPE_NAMES.get(number, f"number {number}")
        if kind not in _FLOATS and kind not in FORMATS:
            raise ValueError(
                f"{name!r:.80} has the type {kind}; graphc has {', '.join([*_FLOATS, *FORMATS])}"
            )
        if math.prod(filter(None, shape)) >> 48:
            raise ValueError(f"its header claims the shape {tuple(shape)} for {name!r:.80}, which is absurd")
        if kind in FORMATS:
            size, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType(number)]
            if not shape or shape[-1] % size:
                raise ValueError(
                    f"{name!r:.80} has the shape {tuple(shape)}, but {kind} has blocks of {size}"
                )
            shape = [*shape[:-1], shape[-1] // size * nbytes]
        dtype = _FLOATS.get(kind, dtypes.uint8)
        self._check_end(start + math.prod(shape) * dtype.itemsize, f"{name!r:.80}")
        array = np.frombuffer(self.data, dtype, math.prod(shape), start).reshape(shape)
        return array, kind if kind in FORMATS else None

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        spans = []
        for field in fields:
            name, (*_, dims, number, offset) = field.name, field.parts
            _check_count(len(dims), _MOST_AXES, f"axes for {name!r:.80}")
            if name in self.arrays:
                raise ValueError(f"its header has the tensor {name!r:.80} twice")
            start = int(start_offs) + int(offset[0])
            self.arrays[name] = self._mapped(name, dims.tolist()[::-1], int(number[0]), start)
            spans.append((start, start + self.arrays[name][0].nbytes, name))
        for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
            if start < end:
                raise ValueError(f"the file is damaged: {first!r:.80} and {second!r:.80} overlap")
