"""One safetensors file. Its metadata holds the format's version, and the other names of tied values."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import FormatError, UsageError
from graphc.ir.dtypes import Array
from graphc.tensors import Tensor
from graphc.tensors.data import natural_array
from graphc.tensors.storage import HOST
from graphc.weights.atomic import replacing

VERSION = 1
VERSION_KEY = "graphc.version"
_TIED_KEY = "graphc.tied"

_DTYPES = {"BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "BF16", "F32", "F64"}
_PICKLE_ADVICE = "graphc opens no pickles, since they can run code; save the weights as safetensors"
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
    b"PK\x03\x04": f"it is a zip archive, such as the pickle that torch.save writes. {_PICKLE_ADVICE}",
    **{bytes([0x80, protocol]): f"it is a pickle. {_PICKLE_ADVICE}" for protocol in range(2, 6)},
    b"GGUF": "it is a GGUF file, not safetensors",
    b"\x93NUMPY": "it is a NumPy .npy file, not safetensors",
}


class Entry(NamedTuple):
    """A value, and all its names. It is stored under the first."""

    names: list[str]
    array: Array


def _array_of(value: Any, name: str) -> Array:
    if isinstance(value, Tensor) and value.is_leaf and value.storage.contents:
        value = value.storage.contents.on(HOST)  # no copy of a whole model
    # safetensors writes memory as it lies, whatever the strides.
    return np.asarray(natural_array(value, f"save_weights: '{name}'"), order="C")


def entries_of(weights: Mapping[str, Any]) -> list[Entry]:
    if not isinstance(weights, Mapping):
        raise UsageError(
            "save_weights: the first argument is a dict from names to values, such as model.state_dict(), "
            f"not a {type(weights).__name__}"
        )
    named = list(weights.items())  # kept alive, so that no id is used twice
    entries: dict[int | str, Entry] = {}
    for name, value in named:
        if not isinstance(name, str) or name == "__metadata__":
            raise UsageError(f"save_weights: {name!r} cannot be a name in a safetensors file")
        key = id(value) if isinstance(value, Tensor | np.ndarray) else name
        if key not in entries:
            entries[key] = Entry([], _array_of(value, name))
        entries[key].names.append(name)
    return list(entries.values())


def write(entries: Sequence[Entry], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    metadata = {VERSION_KEY: str(VERSION), "format": "pt"}  # PyTorch's layouts, which its users' tools check
    if tied := {alias: entry.names[0] for entry in entries for alias in entry.names[1:]}:
        metadata[_TIED_KEY] = json.dumps(tied)
    with replacing(path) as draft:
        try:
            save_file({entry.names[0]: entry.array for entry in entries}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def check_version(metadata: Mapping[str, Any], path: Path) -> None:
    """Other programs' files have no version, and are read as the first."""
    version = str(metadata.get(VERSION_KEY, 1))
    if not version.isdecimal():
        raise FormatError(f"{path}: its format version {version!r} is not an integer")
    if int(version) > VERSION:
        raise FormatError(
            f"{path}: a newer graphc wrote it, in format version {version}; "
            f"this one reads up to version {VERSION}, so upgrade it"
        )


def other_format(start: bytes) -> str | None:
    """What a file that begins with `start` is, if it is something that gets mistaken for weights."""
    return next((what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic)), None)


def _what_is_wrong(start: bytes, size: int, error: Exception) -> str:
    if not size:
        return "the file is empty"
    if start[8:10] == b'{"':  # a header's length, and then its JSON
        return f"the file is truncated or damaged: it has {size:,} bytes ({error})"
    return other_format(start) or f"it is not a safetensors file, or is truncated or damaged ({error})"


def _aliases(metadata: Mapping[str, str], arrays: Mapping[str, Array], path: Path) -> dict[str, Array]:
    try:
        return {alias: arrays[name] for alias, name in json.loads(metadata.get(_TIED_KEY, "{}")).items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FormatError(f"{path}: its list of tied weights is damaged") from None


def read(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as stream:
        start = stream.read(32)
    try:
        # Not mapped: a file that shrinks meanwhile is then an error, not a crash.
        with safe_open(path, "np", backend="pread") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            check_version(metadata, path)
            for name in names:
                if (dtype := opened.get_slice(name).get_dtype()) not in _DTYPES:
                    raise FormatError(f"{path}: '{name}' has the dtype {dtype}, which graphc does not have")
            arrays = {name: opened.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise FormatError(f"{path}: {_what_is_wrong(start, path.stat().st_size, error)}") from None
    return arrays | _aliases(metadata, arrays, path)
