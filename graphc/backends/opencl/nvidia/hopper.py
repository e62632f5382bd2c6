"""Hopper: the tensor memory accelerator copies tiles, and wgmma multiplies them in local memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import (
    LINE_BYTES,
    PANEL,
    STEP,
    Box,
    Engine,
    Matrices,
    PanelCopy,
    Sums,
    Tile,
)
from graphc.backends.opencl.nvidia.operands import Matrix
from graphc.backends.opencl.nvidia.pipeline import local_bytes
from graphc.codegen.loop_ir import Value
from graphc.errors import DeviceError
from graphc.ir import dtypes

MAP_BYTES = 128
# The driver compiles source for sm_90, which refuses these instructions. So they pass as comments.
_HIDDEN = "//sm_90a "
# For each thread that copies and each that multiplies, by the number of warp groups that multiply.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_REGISTERS_TO_GATHER = 72, 216
_DIRECTIVE = "//directive "  # for the head of its function, which OpenCL C cannot reach


def for_sm_90a(ptx_text: bytes) -> bytes:
    """The driver does load PTX that names sm_90a."""
    version = re.search(rb"\.version (\d+)\.(\d+)", ptx_text)
    if not version or tuple(map(int, version.groups())) < (8, 5):
        # Before that, `tensormap.replace` took strides in units of 16 bytes.
        raise DeviceError("it needs PTX 8.5, which drivers have from CUDA 12.5 on")
    text = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx_text.replace(_HIDDEN.encode(), b""))
    head, *functions = text.split(b".reqntid")
    for function in functions:
        directives = re.findall(_DIRECTIVE.encode() + rb"(.*\n)", function)
        head += b"".join([*directives, b".reqntid", function])
    return head


class Hopper(Engine):
    local_bytes = 227 << 10
    is_asynchronous = True
    barrier_wait = "try_wait"

    @property
    def arrivals(self) -> int:
        return 1 + ptx.WARP_GROUP * self.gathers

    @property
    def _handed_over(self) -> tuple[int, int] | None:
        return None if self.groups == 1 else _REGISTERS_TO_GATHER if self.gathers else _REGISTERS[self.groups]

    @property
    def registers(self) -> int:
        return self._handed_over[1] if self._handed_over else super().registers

    def meet(self, matrices: Matrices, scratch: Value) -> None:
        """OpenCL hides addresses from the host, so each work-group makes its own maps: a warp for each."""
        k, described = self.k, {at: matrix for at, matrix in enumerate(matrices) if matrix}
        first = k.address(scratch) + k.convert(k.group * (MAP_BYTES * len(matrices)), dtypes.uint64)
        self._maps = {at: first + MAP_BYTES * at for at in described}
        self._boxes = {at: box for at, (_, box) in described.items()}
        for at, (matrix, box) in described.items():
            with k.when(self.warp.equals(1 + at)):
                self._make_map(matrix, box, self._maps[at])
        # Registers can be handed between warp groups only if the assembler knows how many they start with.
        self.k.asm(f"{_DIRECTIVE}.minnctapersm {2 if self.groups == 1 else 1}")
        if self.cluster == 1:
            return self.k.barrier()
        self.k.asm(f"{_DIRECTIVE}.explicitcluster .reqnctapercluster {self.cluster}")
        meeting = "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"
        return ptx.order(self.k, f"fence.mbarrier_init.release.cluster; {meeting}")

    def _describe(self, matrix: Matrix, box: Box, draft: Value) -> None:
        """Fill in a TMA descriptor. Its layout is private, but each field has an instruction that sets it."""
        k = self.k

        def replace(field: str, value: Value | int, axis: int | None = None) -> None:
            width = 64 if isinstance(value, Value) and value.dtype == dtypes.uint64 else 32
            operands = ",".join(
                str(item) for item in (axis, "$1" if isinstance(value, Value) else value) if item is not None
            )
            text = f"{_HIDDEN}tensormap.replace.tile.{field}.shared::cta.b1024.b{width} [$0],{operands};"
            k.asm(
                text, ptx.word(k, draft), *([value] if isinstance(value, Value) else []), touches_memory=True
            )

        replace("global_address", matrix.address)
        replace("rank", len(matrix.extents) - 1)
        for axis, (extent, length) in enumerate(
            zip(matrix.extents, (PANEL, box.lines // box.sharers, 1, 1, 1))
        ):
            replace("box_dim", ptx.word(k, length), axis)
            replace("global_dim", ptx.word(k, extent), axis)
            replace("element_stride", ptx.word(k, 1), axis)
        for axis, stride in enumerate(matrix.strides):
            replace("global_stride", stride, axis)
        # 16-bit integers, not interleaved, the 128-byte swizzle, and zeros outside.
        for field, code in (("elemtype", 1), ("interleave_layout", 0), ("swizzle_mode", 3), ("fill_mode", 0)):
            replace(field, code)

    def _make_map(self, matrix: Matrix, box: Box, address: Value) -> None:
        k, draft = self.k, local_bytes(self.k, MAP_BYTES, MAP_BYTES)
        ptx.store_local(k, draft + self.lane * 4, [ptx.word(k, 0)])
        ptx.sync_warp(k)
        with k.when(self.lane.equals(0)):
            self._describe(matrix, box, draft)
        ptx.sync_warp(k)
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        k.asm(f"{_HIDDEN}{publish} [$0],[$1],128;", address, ptx.word(k, draft), touches_memory=True)
        ptx.order(k, "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")

    @contextmanager
    def copying(self) -> Iterator[None]:
        k, registers = self.k, self._handed_over
        with k.when(self.group < 0):
            if registers:
                ptx.order(k, f"{_HIDDEN}setmaxnreg.dec.sync.aligned.u32 {registers[0]};")
            with k.when(self.warp.equals(0)):
                for address in self._maps.values():
                    acquire = "fence.proxy.tensormap::generic.acquire.gpu [$0],128;"
                    k.asm(_HIDDEN + acquire, address, touches_memory=True)
            with k.when(k.constant(True, dtypes.bool_) if self.gathers else k.item.equals(0)):
                yield
            if self.gathers:
                ptx.order(k, "cp.async.wait_all;")
            k.statement("leave")
        if registers:
            ptx.order(k, f"{_HIDDEN}setmaxnreg.inc.sync.aligned.u32 {registers[1]};")

    def _alone(self) -> AbstractContextManager[None]:
        """For the one thread that gives the accelerator its orders."""
        return self.k.when(self.k.item.equals(0)) if self.gathers else nullcontext()

    def _place(self, panel: PanelCopy) -> Value:
        return self.k.joined([ptx.word(self.k, coordinate) for coordinate in panel.coordinates])

    def copy(self, panels: Sequence[PanelCopy], nbytes: int, barrier: Value) -> None:
        k = self.k
        if self.gathers:
            self.arrive_after_own_copies(barrier)
        with self._alone():
            ptx.order(k, f"mbarrier.arrive.expect_tx.shared::cta.b64 _,[$0],{nbytes};", barrier)
            for panel in panels:
                text = f"cp.async.bulk.tensor.{len(panel.coordinates)}d.shared::cluster.global"
                text += ".mbarrier::complete_tx::bytes"
                inputs = [
                    ptx.word(k, panel.address),
                    self._maps[panel.matrix],
                    self._place(panel),
                    ptx.word(k, barrier),
                ]
                if (box := self._boxes[panel.matrix]).sharers > 1:
                    ranks = k.index(sum(1 << at * box.spacing for at in range(box.sharers)))
                    first = self.rank - box.share_of(self.rank) * box.spacing
                    inputs.append(k.convert(ranks << first, dtypes.uint16))
                    text = f"{_HIDDEN}{text}.multicast::cluster [$0],[$1,{{$2}}],[$3],$4;"
                else:
                    text += " [$0],[$1,{$2}],[$3];"
                k.asm(text, *inputs, touches_memory=True)

    def _descriptor(self, tile: Tile, step: int) -> Value:
        """Address and strides are in units of 16 bytes: between panels, and between groups of 8 lines."""
        k, box, term = self.k, tile.box, step * STEP
        offset = (
            term * LINE_BYTES if box.terms_are_lines else term // PANEL * box.panel_bytes + term % PANEL * 2
        )
        low = (ptx.word(k, tile.address) >> 4) + (
            offset >> 4 | (box.panel_bytes >> 4 if box.terms_are_lines else 1) << 16
        )
        return k.convert(low, dtypes.uint64) | (8 * LINE_BYTES >> 4) << 32 | 1 << 62

    def multiply(self, sums: Sums, left: Tile | Value, right: Tile, step: int, fresh: bool) -> None:
        name, count = ptx.TYPE_NAMES[self.dtype], len(sums)
        tiles = [left, right] if isinstance(left, Tile) else [right]
        registers = ",".join(f"${at}" for at in range(count))
        first = f"${count}" if isinstance(left, Tile) else f"{{${count}}}"
        turned = [tile.box.terms_are_lines for tile in tiles if self.dtype in dtypes.HALVES]
        flags = ",".join(str(int(flag)) for flag in (not fresh, 1, 1, *turned))
        text = f"wgmma.mma_async.sync.aligned.m64n{8 * count}k{32 // self.dtype.itemsize}.f32.{name}.{name} "
        text += f"{{{registers}}},{first},${count + 1},{flags};"
        inputs = (
            self._descriptor(left, step) if isinstance(left, Tile) else left,
            self._descriptor(right, step),
        )
        self.k.asm(_HIDDEN + text, *inputs, updates=sums)

    @contextmanager
    def batch(self) -> Iterator[None]:
        ptx.order(self.k, f"{_HIDDEN}wgmma.fence.sync.aligned;")
        yield
        ptx.order(self.k, f"{_HIDDEN}wgmma.commit_group.sync.aligned;")

    def wait(self, pending: int, *finished: Sums) -> None:
        updates = [variable for sums in finished for variable in sums]
        self.k.asm(f"{_HIDDEN}wgmma.wait_group.sync.aligned {pending};", updates=updates, touches_memory=True)
