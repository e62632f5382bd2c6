"""Checking an import against the module itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from graphc.importing.model import Model
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.ir.graph import postorder
from graphc.ir.sources import LEAF, SHAPED_BY
from graphc.program.program import Program
from graphc.pytorch.arrays import copied
from graphc.pytorch.capture import Flat, borrowed
from graphc.tensors import Tensor, random
from graphc.tensors.storage import Contents

_CALLS = 2  # the second shows state that the graph lacks
_TIGHT, _LOOSE = 1e-3, 1e-1  # of the root mean square; the second where some floats have 16 bits
_NOISE = 1e-2  # outputs below this may be rounding errors alone


def _is_random(x: Tensor) -> bool:
    nodes = postorder([x.node], lambda node: node.inputs[:1] if node.op is SHAPED_BY else node.inputs)
    return any(node.op is LEAF and node["storage"].random for node in nodes)


def _is_close(expected: Array, found: Array, tolerance: float) -> bool:
    if not dtypes.is_float(expected.dtype):
        return bool((expected != found).sum() <= expected.size * tolerance)
    expected, found = (x.astype(np.float64) for x in (expected, found))
    is_finite = np.isfinite(expected)
    if not np.array_equal(expected[~is_finite], found[~is_finite], equal_nan=True):
        return False
    error, size = (np.linalg.norm(x[is_finite]) for x in (found - expected, expected))
    return bool(error <= tolerance * max(size, _NOISE * is_finite.sum() ** 0.5))


def stirred(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With floats that are all a little different, so that no tie or constant hides anything."""
    generator = torch.Generator().manual_seed(0)

    def moved(x: Any) -> Any:
        noise = torch.rand(x.shape, generator=generator).to(x)
        return x * (1 - noise / 4) + (x == 0) * noise / 4

    return {name: moved(x) if x.is_floating_point() else x for name, x in tensors.items()}


class Agreement:
    """`written` names the weights that a call changes."""

    def __init__(self, flat: Flat, model: Model, written: Collection[str]) -> None:
        self._flat, self._program = flat, Program(model.outputs, "cpu")
        self._state = [model.weights[name].storage for name in written]
        self._written = {id(x) for name, x in flat.module.named_parameters() if name in written}
        self._random = {name for name, x in model.outputs.items() if _is_random(x)}
        tensors = (*model.inputs.values(), *model.outputs.values(), *model.weights.values())
        widths = [x.dtype.itemsize for x in tensors if dtypes.is_float(x.dtype)]
        self._tolerance = _LOOSE if 2 in widths else _TIGHT

    def difference(self, tensors: Mapping[str, Any], calls: int = _CALLS) -> str | None:
        """What differs on these inputs, if anything. No state changes."""
        before = [storage.snapshot() for storage in self._state]
        try:
            with borrowed(self._flat, self._written), np.errstate(all="ignore"), random.seeded(0):
                for call in range(calls):
                    found = self._program({name: copied(x) for name, x in tensors.items()})
                    expected = self._flat.results([x.detach().clone() for x in tensors.values()])
                    if difference := self._compared(expected, found):
                        return difference + " in a second call" * call
        finally:
            for storage, value in zip(self._state, before):
                assert value is not None
                storage.write(Contents(value))
        return None

    def _compared(self, expected: Mapping[str, Any], found: Mapping[str, Array]) -> str | None:
        if list(expected) != list(found):
            return f"the outputs are {list(found)}, and not {list(expected)},"
        for name, value in found.items():
            own = copied(expected[name])
            if (own.shape, own.dtype) != (value.shape, value.dtype):
                return f"{name!r} is {value.dtype} {value.shape}, and not {own.dtype} {own.shape},"
            if name not in self._random and not _is_close(own, value, self._tolerance):
                return f"the values of {name!r} differ"
        return None
