"""What a score loads for each key, such as a padding mask or, in a gradient, a row's statistics.

Every thread needs a quarter of a tile's keys. So a warp loads each key's values once, a tile ahead, and
passes them round through local memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.epilogue import WARP_BYTES
from graphc.codegen.conversions import in_memory, in_registers
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import ALWAYS, Attention, extent, loads_in
from graphc.symbolic import variables


def loads_by_key(kernel: Attention) -> list[Node]:
    return [
        load
        for load in loads_in([kernel.score])
        if load.inputs == (ALWAYS,)
        and load.dtype.itemsize <= 4
        and variables(load["offset"]) & {*kernel.query, *kernel.key} == {*kernel.key}
    ]


class KeyLoads:
    """For tiles of `count` keys, from the one at `first_key` back. `exchange` is the warp's own."""

    def __init__(
        self, k: GroupBuilder, kernel: Attention, scope: Scope, exchange: Value, count: int, first_key: Value
    ) -> None:
        self._k, self._kernel, self._scope, self._count = k, kernel, scope, count
        self._lane, starts = k.item % ptx.WARP, range(0, WARP_BYTES - 4 * count + 1, 4 * count)
        self._places = {load: exchange + start for load, start in zip(loads_by_key(kernel), starts)}
        self._ahead = [(place, k.variable(word)) for place, word in self._words(first_key)]

    def _words(self, first_key: Value) -> Iterator[tuple[Value, Value]]:
        """The thread's share, and where each goes: so that any 16 bytes are all one reader's."""
        k, last = self._k, self._scope.size(extent(self._kernel.key)) - 1
        for key in (self._lane + at for at in range(0, self._count, ptx.WARP)):
            scope = self._scope.at({self._kernel.key[0]: k.minimum(first_key + key, last)})
            offset = key // 16 * 64 + key % 8 // 2 * 16 + key // 8 % 2 * 8 + key % 2 * 4
            for load, place in self._places.items():
                value = k.load(scope.buffers[load["slot"]], scope.size(load["offset"]))
                yield (
                    place + offset,
                    (k.bitcast if load.dtype.itemsize == 4 else k.convert)(value, dtypes.uint32),
                )

    def give(self, first_key: Value, scopes: Sequence[Scope]) -> None:
        """Make a tile's values known in the scopes of the thread's keys, and start on the tile before."""
        if not self._places:
            return
        k = self._k
        for place, word in self._ahead:
            ptx.store_local(k, place, [word.get()])
        ptx.sync_warp(k)
        for load, place in self._places.items():
            for first in range(0, len(scopes), 4):
                words = ptx.load_local(k, place + self._lane % 4 * 16 + first * 16, dtypes.uint32)
                values = (k.bitcast if load.dtype.itemsize == 4 else k.convert)(words, in_memory(load.dtype))
                for scope, value in zip(scopes[first:], ptx.lanes_of(k, values)):
                    scope.known[load] = k.convert(value, in_registers(load.dtype))
        ptx.sync_warp(k)
        for (_, word), (_, value) in zip(self._ahead, self._words(k.maximum(first_key - self._count, 0))):
            word.set(value)
