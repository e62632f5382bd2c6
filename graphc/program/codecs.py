"""A call's encoded inputs and outputs: between users' arrays and the codes that the graph takes and gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from graphc.errors import DTypeError, IndexRangeError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import LEAF
from graphc.program.definition import Definition
from graphc.tensors.encodings import ENCODED, NARROW_DTYPES, vocabulary_of


@lru_cache(16)
def _codes_of(encoding: str) -> dict[str, int]:
    return {word: code for code, word in enumerate(vocabulary_of(encoding) or ())}


class Codecs:
    """A string outside the vocabulary gets a negative code, which holds for one call: ~0, ~1 and so on."""

    def __init__(self, definition: Definition) -> None:
        marks = [node for node in walk(definition.roots) if node.op is ENCODED]
        self._inputs: dict[str, str] = {
            mark.inputs[0]["storage"].name: mark["encoding"] for mark in marks if mark.inputs[0].op is LEAF
        }
        self.are_needed = bool(marks)

    def encoded(self, values: Mapping[str, Any], unknown: dict[str, int]) -> dict[str, Any]:
        """Adds to `unknown` the strings that are in no vocabulary."""
        return {
            name: codes_for(value, self._inputs[name], name, unknown) if name in self._inputs else value
            for name, value in values.items()
        }


def decoded(outputs: Iterable[Node], results: Iterable[Any], unknown: Mapping[str, int]) -> list[Array]:
    return [
        _decoded(result, node["encoding"], unknown) if node.op is ENCODED else result
        for node, result in zip(outputs, results)
    ]


def codes_for(value: Any, encoding: str, name: str, unknown: dict[str, int]) -> Any:
    dtype = getattr(value, "dtype", None)
    if encoding in NARROW_DTYPES:
        if dtype == NARROW_DTYPES[encoding]:
            return np.asarray(value).view(dtypes.uint8)
        if dtype == dtypes.uint8:
            return value
        raise DTypeError(
            f"input {name!r} is {encoding}, but the value is {dtype or type(value).__name__}; "
            f"pass an array of ml_dtypes.{encoding}, or its bits in uint8"
        )
    words, known = np.asarray(value, object), _codes_of(encoding)
    codes = []
    for word in words.flat:
        if not isinstance(word, str):
            raise DTypeError(f"input {name!r} holds strings, but the value has {word!r:.60}")
        codes.append(known[word] if word in known else unknown.setdefault(word, ~len(unknown)))
    return np.array(codes, dtypes.int64).reshape(words.shape)


def _decoded(codes: Array, encoding: str, unknown: Mapping[str, int]) -> Array:
    if encoding in NARROW_DTYPES:
        return codes.view(NARROW_DTYPES[encoding])
    known = _codes_of(encoding)
    if ((codes >= len(known)) | (codes < -len(unknown))).any():
        raise IndexRangeError("an output of strings holds a code that stands for none")
    return np.array([*known, *reversed(list(unknown))], object)[codes, ...]
