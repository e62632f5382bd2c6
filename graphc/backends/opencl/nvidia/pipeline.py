"""How the warp groups of a work-group hand tiles and turns to each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import LINE_BYTES, PANEL, Box, Engine, PanelCopy, swizzled
from graphc.backends.opencl.nvidia.operands import Operand
from graphc.backends.opencl.nvidia.runs import CHUNK, address_of
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.schedule.kernels import extent
from graphc.symbolic import at_most

_SWIZZLE_BYTES = 1024
_OWN_ADDRESS = 0x3FFFF
# Local memory that is not for tiles: barriers, TMA descriptors, and the padding that aligns the tiles.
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


def _panels(engine: Engine, scope: Scope, fetch: Fetch, address: Value) -> Iterator[PanelCopy]:
    """The work-group's own share of each."""
    number, operand, box, line, element = fetch
    skipped = box.share_of(engine.rank) * (box.lines // box.sharers)
    for part in range(box.parts):
        for panel in range(box.panels):
            coordinates = [element + panel * PANEL, line + skipped, *operand.coordinates(scope, part)]
            yield PanelCopy(number, coordinates, address + skipped * LINE_BYTES)
            address += box.panel_bytes


def _gather(k: GroupBuilder, scope: Scope, fetch: Fetch, address: Value) -> None:
    """Each thread copies runs of 16 bytes from wherever they lie, as a convolution's windows need."""
    _, operand, box, first_line, first_element = fetch
    assert operand.gathered is not None
    chunks, line_count = PANEL // CHUNK, scope.size(extent(operand.lines))
    # With few channels, neighbouring windows share most of their bytes.
    cache = "ca" if at_most(operand.elements[-1].extent, PANEL // 2) else "cg"
    for panel in range(box.panels):
        element = first_element + (panel * PANEL + k.item % chunks * CHUNK)
        along = scope.at_offset(operand.elements, element)
        for first in range(0, box.lines, ptx.WARP_GROUP // chunks):
            line = first_line + (first + k.item // chunks)
            is_inside = (line < line_count) & (element < scope.size(extent(operand.elements)))
            source, is_read = address_of(along.at_offset(operand.lines, line), operand.gathered, is_inside)
            target = address + (
                swizzled(k.item // chunks, k.item % chunks) + first * LINE_BYTES + panel * box.panel_bytes
            )
            nbytes = k.select(is_read, ptx.word(k, 16), 0)
            k.asm(
                f"cp.async.{cache}.shared.global [$0],[$1],16,$2;",
                ptx.word(k, target),
                source,
                nbytes,
                touches_memory=True,
            )


class Ring:
    """Slots that the copiers fill and the others drain, in order. A position counts slots from the start.

    In a cluster, a slot is filled again only once every work-group has drained its own.
    """

    def __init__(self, engine: Engine, slots: int, slot_bytes: int, reading_groups: int) -> None:
        self._engine, self._slots, self._slot_bytes = engine, slots, slot_bytes
        k = self._k = engine.k
        self._data, self._full = local_bytes(k, slots * slot_bytes), local_bytes(k, 16 * slots, 8)
        self._empty, readers = self._full + 8 * slots, 4 * reading_groups * engine.cluster
        with k.when(k.item < slots):
            for barriers, arrivals in ((self._full, engine.arrivals), (self._empty, readers)):
                ptx.order(k, f"mbarrier.init.shared.b64 [$0],{arrivals};", barriers + 8 * k.item)
            if engine.is_asynchronous:
                ptx.order(k, "fence.proxy.async.shared::cta;")

    def _await(self, barriers: Value, position: Value, lag: int) -> Value:
        """It gives the slot's offset."""
        test = f"mbarrier.{self._engine.barrier_wait}.parity.shared.b64 p,[$0],$1"
        slot, parity = position % self._slots, (position // self._slots + lag) & 1
        ptx.order(self._k, f"{{ .reg .pred p; again: {test}; @!p bra again; }}", barriers + 8 * slot, parity)
        return slot * self._slot_bytes

    def fill(self, position: Value, scope: Scope, fetches: Sequence[Fetch]) -> None:
        """Copy tiles, end to end, into a slot once it has been drained."""
        address, panels, nbytes = self._data + self._await(self._empty, position, lag=1), list[PanelCopy](), 0
        for fetch in fetches:
            if fetch.operand.gathered:
                _gather(self._k, scope, fetch, address)
            else:
                panels += _panels(self._engine, scope, fetch, address)
                nbytes += fetch.box.nbytes
            address += fetch.box.nbytes
        self._engine.copy(panels, nbytes, self._full + 8 * (position % self._slots))

    def await_readers(self, end: Value) -> None:
        """A work-group must stay for as long as others of its cluster may signal its barriers."""
        if self._engine.cluster > 1:
            with self._k.unrolled(end, end + self._slots, times=1) as position:
                self._await(self._empty, position, lag=1)

    def read(self, position: Value) -> Value:
        """The slot's address, once it is full."""
        engine, offset = self._engine, self._await(self._full, position, lag=0)
        if engine.gathers and engine.is_asynchronous:
            ptx.order(self._k, "fence.proxy.async.shared::cta;")
        # In a cluster, an address's high bits name its work-group, and the tensor cores take only the others.
        return (self._data & _OWN_ADDRESS if engine.cluster > 1 else self._data) + offset

    def release(self, position: Value, when: Value | None = None) -> None:
        lane, cluster = self._engine.lane, self._engine.cluster
        speaks, barrier = (
            lane < cluster if when is None else (lane < cluster) & when,
            self._empty + 8 * (position % self._slots),
        )
        test = ".reg .pred p; setp.ne.u32 p,$1,0;"
        if cluster == 1:
            text = f"{{ .reg .b64 state; {test} @p mbarrier.arrive.shared.b64 state,[$0]; }}"
            return ptx.order(self._k, text, barrier, speaks)
        arrive = "mapa.shared::cluster.u32 there,$0,$2; @p mbarrier.arrive.shared::cluster.b64 _,[there];"
        return ptx.order(self._k, f"{{ .reg .b32 there; {test} {arrive} }}", barrier, speaks, lane % cluster)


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
