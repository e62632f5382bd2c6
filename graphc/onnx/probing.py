"""Examining a node whose inputs were refused, so that its own refusals are listed too.

Nothing is known of those inputs, so the node is tried on stand-ins of each likely rank, with sizes that fit
anything. Only a refusal that does not come from the stand-ins counts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from graphc.importing.refusals import DataDependentError, UnsupportedError
from graphc.tensors import Tensor, creation

_RANKS = (4, 3, 2, 1, 5, 0)
_DTYPES = {
    "tensor(float)": "float32",
    "tensor(int64)": "int64",
    "tensor(uint8)": "uint8",
    "tensor(bool)": "bool",
}
_NAME = "<refused>"


def _stand_in(at: int, rank: int, schema: onnx.defs.OpSchema | None) -> Tensor:
    types = schema.inputs[min(at, len(schema.inputs) - 1)].types if schema and schema.inputs else ()
    dtype = next((dtype for name, dtype in _DTYPES.items() if name in types), "float32")
    return creation.input(f"{_NAME}{at}", [f"{_NAME}{at}_{axis}" for axis in range(rank)], dtype)


def trials(inputs: Sequence[Any], refused: object, schema: onnx.defs.OpSchema | None) -> Iterator[list[Any]]:
    for rank in _RANKS:
        yield [_stand_in(at, rank, schema) if x is refused else x for at, x in enumerate(inputs)]


def is_own(error: UnsupportedError) -> bool:
    """Whether a refusal in a trial would stand with the real inputs too."""
    if isinstance(error, DataDependentError):
        return not any(name.startswith(_NAME) for name in error.cure or ())
    return error.cure is None
