"""Values of types that no device has, which a graph holds as integer codes.

A float of under 16 bits or an integer of under 8 is its bits, in uint8. A string is its place in a
vocabulary, in int64. `ENCODED` marks such an input or output, and a call converts at those marks.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DType
from graphc.ir.forms import Saved
from graphc.ir.node import Node
from graphc.tensors.operands import apply, composite

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

NARROW_DTYPES: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in ml_dtypes.__all__
    if name.startswith(("float", "int", "uint"))
}


def vocabulary_of(encoding: str) -> list[str] | None:
    try:
        words = json.loads(encoding)
    except (ValueError, RecursionError):
        return None
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


def _check(codes: Node, *, encoding: str) -> None:
    if encoding in NARROW_DTYPES:
        checks.expect(codes.dtype == dtypes.uint8, "its bits are not uint8")
    else:
        checks.expect(vocabulary_of(encoding) is not None, f"there is no encoding {encoding!r:.60}")
        checks.expect(codes.dtype == dtypes.int64, "its codes are not int64")


@composite(check=_check, saved=Saved(range(1, 2), encoding="text"))
def ENCODED(codes: Tensor, *, encoding: str) -> Tensor:
    """`encoding` is the name of a narrow dtype, or a vocabulary in JSON."""
    return codes


def as_narrow(bits: Tensor, dtype: DType) -> Tensor:
    return apply(ENCODED, bits, encoding=dtype.name)


def as_strings(codes: Tensor, vocabulary: Sequence[str]) -> Tensor:
    return apply(ENCODED, codes, encoding=json.dumps(list(vocabulary)))
