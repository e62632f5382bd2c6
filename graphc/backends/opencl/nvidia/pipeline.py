"""How the warp groups of a work-group hand tiles and turns to each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import PANEL, Box, Engine, PanelCopy
from graphc.backends.opencl.nvidia.operands import Operand
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes

_SWIZZLE_BYTES = 1024
# Local memory that is not for tiles: barriers, tensor maps, and the padding that aligns the tiles.
BOOKKEEPING_BYTES = 2 * _SWIZZLE_BYTES


def local_bytes(k: GroupBuilder, count: int, alignment: int = _SWIZZLE_BYTES) -> Value:
    return k.convert(k.address(k.local(dtypes.uint8, count, alignment), dtypes.uint32), k.index_dtype)


class Fetch(NamedTuple):
    """One tile of the kernel's operand with this `number`."""

    number: int
    operand: Operand
    box: Box
    line: Value
    element: Value


class Ring:
    """Slots that the copiers fill and the others drain, in order. A position counts slots from the start."""

    def __init__(self, engine: Engine, slots: int, slot_bytes: int, reading_groups: int) -> None:
        self._engine, self._slots, self._slot_bytes = engine, slots, slot_bytes
        k = self._k = engine.k
        self._data, self._full = local_bytes(k, slots * slot_bytes), local_bytes(k, 16 * slots, 8)
        self._empty = self._full + 8 * slots
        with k.when(k.item < slots):
            for barriers, arrivals in ((self._full, engine.arrivals), (self._empty, 4 * reading_groups)):
                ptx.order(k, f"mbarrier.init.shared.b64 [$0],{arrivals};", barriers + 8 * k.item)
            if engine.is_asynchronous:
                ptx.order(k, "fence.proxy.async.shared::cta;")

    def _await(self, barriers: Value, position: Value, lag: int) -> Value:
        test = f"mbarrier.{self._engine.barrier_wait}.parity.shared.b64 p,[$0],$1"
        slot, parity = position % self._slots, (position // self._slots + lag) & 1
        ptx.order(self._k, f"{{ .reg .pred p; again: {test}; @!p bra again; }}", barriers + 8 * slot, parity)
        return self._data + slot * self._slot_bytes

    def fill(self, position: Value, scope: Scope, fetches: Sequence[Fetch]) -> None:
        """Copy tiles, end to end, into a slot once it has been drained."""
        address, panels = self._await(self._empty, position, lag=1), []
        for number, operand, box, line, element in fetches:
            for part in range(box.parts):
                for panel in range(box.panels):
                    panels.append(
                        PanelCopy(
                            number,
                            [element + panel * PANEL, line, *operand.coordinates(scope, part)],
                            address,
                        )
                    )
                    address += box.panel_bytes
        nbytes = sum(fetch.box.nbytes for fetch in fetches)
        self._engine.copy(panels, nbytes, self._full + 8 * (position % self._slots))

    def read(self, position: Value) -> Value:
        """The slot's address, once it is full."""
        return self._await(self._full, position, lag=0)

    def release(self, position: Value, when: Value | None = None) -> None:
        speaks = self._engine.lane.equals(0) if when is None else self._engine.lane.equals(0) & when
        text = (
            "{ .reg .pred p; .reg .b64 state; setp.ne.u32 p,$1,0; @p mbarrier.arrive.shared.b64 state,[$0]; }"
        )
        ptx.order(self._k, text, self._empty + 8 * (position % self._slots), speaks)


class Turns:
    """Warp groups take the tensor cores in turn, so that one's other work hides behind another's products."""

    def __init__(self, engine: Engine, wanted: bool) -> None:
        self._engine, self._wanted = engine, wanted
        if wanted:
            with engine.k.when(engine.group.equals(engine.groups - 1)):
                self._pass()

    def _pass(self) -> None:
        following = (self._engine.group + 1) % self._engine.groups
        ptx.order(self._engine.k, f"bar.arrive $0,{2 * ptx.WARP_GROUP};", following + 1)

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._wanted:
            ptx.order(self._engine.k, f"bar.sync $0,{2 * ptx.WARP_GROUP};", self._engine.group + 1)
        yield
        if self._wanted:
            self._pass()
