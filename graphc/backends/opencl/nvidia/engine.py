"""What a generation of tensor cores supplies: how tiles reach local memory, and how they are multiplied.

A tile is panels of 64 elements. Each line of a panel is 128 bytes, whose 16-byte chunks are exchanged by the
line's number modulo 8, so that neither a row nor a column of chunks meets the same bank twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple, TypeAlias

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.operands import Matrix
from graphc.codegen.loop_ir import Operand, Value, Variable
from graphc.ir.dtypes import DType, float32

PANEL = 64
LINE_BYTES = 128
STEP = 16  # terms that one instruction adds
BAND = 64  # rows that a warp group multiplies at once, 16 for each warp

_REGISTER_FILE = 1 << 16

# A band of results: one variable for each 8 columns. A thread holds two neighbouring columns, from
# `lane % 4 * 2`, of the warp's rows `lane // 4` and `lane // 4 + 8`.
Sums: TypeAlias = "list[Variable]"


def new_sums(k: GroupBuilder, columns: int) -> Sums:
    return [k.variable(k.constant(0, float32, 4)) for _ in range(columns // 8)]


def swizzled(line: Value, chunk: Operand) -> Value:
    """The offset in bytes of a chunk of a panel."""
    return line * LINE_BYTES + ((line & 7) ^ chunk) * 16


class Box(NamedTuple):
    """The shape of an operand's tiles."""

    lines: int
    panels: int
    parts: int
    terms_are_lines: bool  # the sum runs across the lines, not along them
    sharers: int = 1  # work-groups of a cluster, which each copy some of its lines to all
    spacing: int = 1  # of their ranks

    def share_of(self, rank: Value) -> Value:
        return rank // self.spacing % self.sharers

    @property
    def panel_bytes(self) -> int:
        return self.lines * LINE_BYTES

    @property
    def nbytes(self) -> int:
        return self.parts * self.panels * self.panel_bytes


# For each of a kernel's operands; None for one that threads gather.
Matrices: TypeAlias = "Sequence[tuple[Matrix, Box] | None]"


class Tile(NamedTuple):
    address: Value
    box: Box

    def part(self, number: int) -> Tile:
        return Tile(self.address + number * self.box.panels * self.box.panel_bytes, self.box)

    def band(self, number: Operand) -> Tile:
        """The tile, from one of its bands of rows on."""
        return Tile(
            self.address + number * (self.box.panel_bytes if self.box.terms_are_lines else BAND * LINE_BYTES),
            self.box,
        )


class PanelCopy(NamedTuple):
    matrix: int  # its number among the kernel's
    coordinates: Sequence[Value]
    address: Value


class Engine:
    """A work-group is one warp group that copies, and then some that multiply."""

    local_bytes: ClassVar[int]
    is_asynchronous: ClassVar[bool]  # products run on while their warps do other work
    barrier_wait: ClassVar[str]

    def __init__(
        self, k: GroupBuilder, dtype: DType, groups: int, cluster: int = 1, gathers: bool = False
    ) -> None:
        """If it `gathers`, all the copiers' threads also make copies of their own."""
        self.k, self.dtype, self.groups, self.cluster, self.gathers = k, dtype, groups, cluster, gathers
        self.rank = k.group % cluster
        self.lane = k.item % ptx.WARP
        self.warp = ptx.uniform(k, k.item // ptx.WARP)
        self.group = self.warp // 4 - 1  # among those that multiply

    @property
    def arrivals(self) -> int:
        """That complete a copy's barrier."""
        raise NotImplementedError

    @property
    def registers(self) -> int:
        """Of a thread that multiplies."""
        return min(_REGISTER_FILE // ptx.WARP_GROUP // (self.groups + 1), 128 if self.groups == 1 else 255)

    def meet(self, matrices: Matrices, scratch: Value) -> None:
        """Get ready to copy these. The barriers are set up, so then wait for all who will use them."""
        raise NotImplementedError

    def arrive_after_own_copies(self, barrier: Value) -> None:
        ptx.order(self.k, "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """The code inside is the copiers', who then leave. The code after it is the others'."""
        raise NotImplementedError
        yield

    def copy(self, panels: Sequence[PanelCopy], nbytes: int, barrier: Value) -> None:
        """Start copies that complete `barrier`. What lies outside a matrix reads as 0."""
        raise NotImplementedError

    def multiply(self, sums: Sums, left: Tile | Value, right: Tile, step: int, fresh: bool) -> None:
        """Add 16 terms to a band, or with `fresh` replace it. `left` may be four words in registers."""
        raise NotImplementedError

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Products that `wait` counts as one."""
        yield

    def wait(self, pending: int, *finished: Sums) -> None:
        """Until all but the last `pending` batches are done. Only then may their sums be read."""
