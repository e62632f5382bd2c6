"""A model in llama.cpp's GGUF format: one file, or numbered parts. See docs/formats.md."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from graphc.backends import host_memory
from graphc.errors import FormatError, needed
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.system.pages import forgetting
from graphc.tensors.blocks import FORMATS
from graphc.weights import foreign

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_CHUNK = 1 << 18  # bytes that are decoded at once


def is_named(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_meant(path: Path) -> bool:
    """Its first bytes decide. Where they tell nothing, as after a failed download, its name does."""
    start = foreign.start_of(path)
    return start.startswith(b"GGUF") or (is_named(path.name) and not foreign.is_safetensors(start))


def part_names(name: str) -> list[str]:
    """Of all the files of the model that has a file of this name."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{at:05}-of-{part[3]}{part[4]}" for at in range(1, int(part[3]) + 1)] or [name]


def models_among(names: Iterable[str]) -> list[str]:
    """One file of each model. Those of an image encoder, which are published beside it, do not count."""
    own = [name for name in sorted(names) if is_named(name) and not re.search(r"(^|/)\.|mmproj", name)]
    return sorted({_PART.sub(r"\1-of-\3", name): name for name in reversed(own)}.values())


def model_in(folder: Path) -> Path | None:
    found = models_among(path.name for path in folder.iterdir() if not path.is_dir())
    if len(found) > 1:
        raise FormatError(
            f"{folder}: it holds several GGUF models; pass the path of one of {', '.join(found)}"
        )
    return folder / found[0] if found else None


class _Part:
    def __init__(self, path: Path) -> None:
        if not foreign.start_of(path).startswith(b"GGUF"):
            raise FormatError(f"{path}: {foreign.why_not(path, 'a GGUF file')}")
        needed("gguf", f"reading {path}")
        from graphc.weights.gguf_reader import Reader

        self.path = path
        try:
            with host_memory.refusal_explained(path.stat().st_size, f"mapping {path}"):
                self.reader = Reader(path)
        except UnicodeDecodeError:
            raise FormatError(f"{path}: the file is damaged: a name in its header is not UTF-8") from None
        except ValueError as error:
            raise FormatError(f"{path}: {error}") from None

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        from graphc.weights.gguf_reader import value_of

        if key not in self.reader.fields:
            return default
        value, item_kinds = value_of(self.reader.fields[key]), getattr(kind, "__args__", None)
        if item_kinds and isinstance(value, list):
            fits = all(type(item) in item_kinds for item in value[:1])
        else:
            fits = kind is object or type(value) is kind or (type(value), kind) == (int, float)
        if not fits:
            wanted = kind if item_kinds else kind.__name__
            shown = value[:4] if isinstance(value, list) else value
            raise FormatError(f"{self.path}: its {key} must be {wanted}, not {shown!r:.60}")
        return value


def _parts(given: _Part) -> list[_Part]:
    path, count = given.path, given.get("split.count", int, 1)
    if count <= 1:
        return [given]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count or path not in paths:
        raise FormatError(
            f"{path}: it is one of {count:,} parts, whose names must end as in -00001-of-{count:05}.gguf"
        )
    if missing := [part.name for part in paths if not part.is_file()]:
        raise FormatError(f"{path}: {len(missing)} of its {count} parts are missing, such as {missing[0]}")
    parts = [given if part == path else _Part(part) for part in paths]
    for number, part in enumerate(parts):
        if (part.get("split.no", int), part.get("split.count", int)) != (number, count):
            raise FormatError(f"{part.path}: its header says that it is not part {number + 1} of {count}")
    return parts


class GgufModel:
    """`arrays` are read-only memory maps: floats, or the bytes of blocks with the name of their format."""

    def __init__(self, path: Path) -> None:
        parts = _parts(_Part(path))
        self.path, self._first = path, parts[0]
        self.arrays = {name: x for part in parts for name, x in part.reader.arrays.items()}
        held = sum(len(part.reader.arrays) for part in parts)
        if not len(self.arrays) == held == self.get("split.tensors.count", int, held):
            raise FormatError(
                f"{path}: its parts are not those of one model: tensors are missing or repeated"
            )

    def keys(self) -> Iterable[str]:
        return self._first.reader.fields.keys()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """A value of the metadata, which must be of this `kind`, such as `int` or `list[str]`."""
        return self._first.get(key, kind, default)

    def require(self, key: str, kind: Any) -> Any:
        if (value := self.get(key, kind)) is None:
            raise FormatError(f"{self.path}: its metadata lacks {key}")
        return value


def decoded_shape(array: Array, format: str | None) -> tuple[int, ...]:
    if format is None:
        return array.shape
    own = FORMATS[format]
    return (*array.shape[:-1], array.shape[-1] // own.nbytes * own.size)


def _fill(target: Array, array: Array, format: str | None) -> None:
    import gguf

    size, length = (FORMATS[format].size, FORMATS[format].nbytes) if format else (1, 1)
    blocks, rows, step = array.reshape(-1, length), target.reshape(-1, size), _CHUNK // length
    for first in range(0, len(blocks), step):
        chunk = forgetting(blocks[first : first + step])
        if format:
            # In one row, since the package loops over rows. A damaged scale may be infinite.
            with np.errstate(all="ignore"):
                chunk = gguf.dequantize(chunk.reshape(1, -1), gguf.GGMLQuantizationType[format])
        rows[first : first + step] = chunk.reshape(-1, size)


def read(path: Path) -> dict[str, Array]:
    """Floats as they are stored, and blocks as float32."""
    stored = GgufModel(path).arrays
    types = [
        (decoded_shape(x, format), dtypes.float32 if format else x.dtype) for x, format in stored.values()
    ]
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)
    host_memory.require(nbytes, f"loading {path}")
    with host_memory.refusal_explained(nbytes, f"loading {path}"):
        arrays = {name: np.empty(*own) for name, own in zip(stored, types)}
    for name, array in arrays.items():
        _fill(array, *stored[name])
    return arrays
