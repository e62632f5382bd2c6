"""One safetensors file. Its metadata holds the format's version, and the other names of tied values."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import FormatError, UsageError
from graphc.ir.dtypes import Array
from graphc.tensors import Tensor
from graphc.tensors.data import natural_array
from graphc.tensors.storage import HOST
from graphc.weights import foreign
from graphc.weights.atomic import replacing

VERSION = 1
VERSION_KEY = "graphc.version"
_TIED_KEY = "graphc.tied"

_DTYPES = {"BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "BF16", "F32", "F64"}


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


def write_arrays(arrays: dict[str, Array], metadata: dict[str, str], path: Path) -> None:
    """The `arrays` are row-major. A write that fails leaves the earlier file whole."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with replacing(path) as draft:
        try:
            save_file(arrays, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def write(entries: Sequence[Entry], path: Path) -> None:
    metadata = {VERSION_KEY: str(VERSION), "format": "pt"}  # PyTorch's layouts, which its users' tools check
    if tied := {alias: entry.names[0] for entry in entries for alias in entry.names[1:]}:
        metadata[_TIED_KEY] = json.dumps(tied)
    write_arrays({entry.names[0]: entry.array for entry in entries}, metadata, path)


def check_version(version: object, newest: int, path: Path) -> None:
    text = str(version)
    if not text.isdecimal() or len(text) > 9:
        raise FormatError(f"{path}: its format version {text!r:.40} is not an integer")
    if int(text) > newest:
        raise FormatError(
            f"{path}: a newer graphc wrote it, in format version {text}; "
            f"this one reads up to version {newest}, so upgrade it"
        )


def check_weights_version(metadata: Mapping[str, Any], path: Path) -> None:
    """Other programs' files have no version, and are read as the first."""
    check_version(metadata.get(VERSION_KEY, 1), VERSION, path)


def _what_is_wrong(path: Path, expected: str, error: Exception) -> str:
    start = foreign.start_of(path)
    if foreign.is_safetensors(start):
        return f"the file is truncated or damaged: it has {path.stat().st_size:,} bytes ({error})"
    return (
        foreign.mistaken_for(start, expected) or f"it is not {expected}, or is truncated or damaged ({error})"
    )


def _aliases(metadata: Mapping[str, str], arrays: Mapping[str, Array], path: Path) -> dict[str, Array]:
    try:
        return {alias: arrays[name] for alias, name in json.loads(metadata.get(_TIED_KEY, "{}")).items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{path}: its list of tied weights is damaged") from None


def read_arrays(
    path: Path, expected: str, check: Callable[[Mapping[str, str], Path], None]
) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, and the metadata, which has passed `check` before any array is read.

    safetensors compares the sizes that the header claims with the file's before it allocates.
    """
    from safetensors import SafetensorError, safe_open

    foreign.start_of(path)  # Python's own errors for a file that cannot be opened
    try:
        # Not mapped: a file that shrinks meanwhile is then an error, not a crash.
        with safe_open(path, "np", backend="pread") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            check(metadata, path)
            for name in names:
                if (dtype := opened.get_slice(name).get_dtype()) not in _DTYPES:
                    raise FormatError(f"{path}: '{name}' has the dtype {dtype}, which graphc does not have")
            return {name: opened.get_tensor(name) for name in names}, metadata
    except FormatError:
        raise
    except (SafetensorError, ValueError, OverflowError) as error:  # NumPy's, for a shape that it cannot have
        raise FormatError(f"{path}: {_what_is_wrong(path, expected, error)}") from None


def read(path: Path) -> dict[str, Array]:
    arrays, metadata = read_arrays(path, "a safetensors file", check_weights_version)
    return arrays | _aliases(metadata, arrays, path)
