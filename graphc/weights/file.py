"""One safetensors file. Its metadata holds the format's version, and the other names of tied values."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import FormatError, UsageError
from graphc.ir.dtypes import Array
from graphc.tensors import Tensor
from graphc.tensors.data import natural_array
from graphc.tensors.storage import HOST
from graphc.weights import container
from graphc.weights.kinds import METADATA

VERSION = 1
VERSION_KEY = "graphc.version"
_TIED_KEY = "graphc.tied"
_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 has none


class Entry(NamedTuple):
    """A value, and all its names. It is stored under the first."""

    names: list[str]
    array: Array


def _array_of(value: Any, name: str) -> Array:
    if isinstance(value, Tensor) and value.is_leaf and value.storage.contents:
        value = value.storage.contents.on(HOST)  # no copy of a whole model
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
        if not isinstance(name, str) or name == METADATA or _SURROGATE.search(name):
            raise UsageError(f"save_weights: {name!r} cannot be a name in a safetensors file")
        key = id(value) if isinstance(value, Tensor | np.ndarray) else name
        if key not in entries:
            entries[key] = Entry([], _array_of(value, name))
        entries[key].names.append(name)
    return list(entries.values())


def write(entries: Sequence[Entry], draft: Path, target: Path) -> None:
    metadata = {VERSION_KEY: str(VERSION), "format": "pt"}  # PyTorch's layouts, which its users' tools check
    if tied := {alias: entry.names[0] for entry in entries for alias in entry.names[1:]}:
        metadata[_TIED_KEY] = json.dumps(tied, sort_keys=True)
    container.write({entry.names[0]: entry.array for entry in entries}, metadata, draft, target)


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


def _aliases(metadata: Mapping[str, str], arrays: Mapping[str, Array], path: Path) -> dict[str, Array]:
    try:
        return {alias: arrays[name] for alias, name in json.loads(metadata.get(_TIED_KEY, "{}")).items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{path}: its list of tied weights is damaged") from None


def read(path: Path, mapped: bool = False) -> dict[str, Array]:
    arrays, metadata = container.read(path, "a safetensors file", check_weights_version, mapped)
    return arrays | _aliases(metadata, arrays, path)
