"""What a tier makes of a kernel, and the calling convention that its functions share.

A function takes the kernel's buffers, then its workspaces, then its dims, then its own launch-time integers.
Grids have one dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.hardware import GROUP, Hardware
from graphc.codegen.conversions import in_memory
from graphc.codegen.loop_ir import Function, Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.schedule.kernels import ALWAYS, LOAD, Kernel, Sort, Store
from graphc.symbolic import Evaluator, Size


@dataclass(frozen=True)
class Setting:
    """What a lowering depends on, beside its kernel."""

    hardware: Hardware
    index_dtype: DType
    is_forced: bool = False  # the user named a tier, which then takes even work that others do faster


@dataclass(frozen=True, eq=False)
class Workspace:
    """A buffer that the stages of one launch share. It starts with whatever was there before."""

    dtype: DType
    count: Size | Callable[[Evaluator], int]

    def nbytes(self, sizes: Evaluator) -> int:
        return (self.count(sizes) if callable(self.count) else sizes(self.count)) * self.dtype.itemsize


def workspace_store(kernel: Kernel, offset: Size, value: Node) -> Store:
    """Into the slot after the kernel's own, which `Scope.with_buffer` supplies."""
    return Store(LOAD(ALWAYS, slot=len(kernel.slots), offset=offset, shape=(), dtype=value.dtype), value)


@dataclass(frozen=True, eq=False)
class Stage:
    function: Function
    group_size: int
    local_bytes: int
    read_only: tuple[Value, ...]  # the parameters that nothing writes while it runs
    workspaces: tuple[Workspace, ...]  # stages of one launch that list them at one place share the buffer

    def over(self, groups: int, *arguments: int) -> Call:
        return Call(self, groups, arguments)


class Call(NamedTuple):
    stage: Stage
    groups: int  # with none, the call is left out
    arguments: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Lowering:
    """All `stages` are built. At given sizes, `calls` says which run, in what order and how often."""

    stages: Sequence[Stage]
    calls: Callable[[Evaluator], Sequence[Call]]


def lowering_of(
    kernel: Kernel,
    possible_stages: Callable[[], Sequence[Stage]],
    calls: Callable[[Evaluator], Sequence[Call]],
) -> Lowering:
    """Where all sizes are fixed, only the stages that they call for are made."""
    if kernel.named_dims:
        return Lowering(possible_stages(), calls)
    return Lowering(list(dict.fromkeys(call.stage for call in calls(Evaluator({})))), calls)


@dataclass(frozen=True)
class Tier:
    name: str
    suits: Callable[[Hardware], bool]
    lower: Callable[[Kernel, Setting], Lowering | None]  # None leaves the kernel to the next tier
    # Takes the built program's binary, which on NVIDIA is PTX text, and gives the one to load instead.
    rewrite_binary: Callable[[bytes], bytes] | None = None


class Template:
    """One stage in the making."""

    def __init__(
        self, kernel: Kernel, setting: Setting, group_size: int = GROUP, workspaces: Sequence[Workspace] = ()
    ) -> None:
        self.hardware, self._spaces = setting.hardware, tuple(workspaces)
        self.k = k = GroupBuilder(group_size, setting.index_dtype)
        buffers = [k.parameter(in_memory(dtype), pointer=True) for dtype in kernel.slots]
        self.workspaces = [k.parameter(in_memory(space.dtype), pointer=True) for space in workspaces]
        self.scope = Scope(k, buffers, {dim: self.argument() for dim in kernel.dims})
        written = (1, 2) if isinstance(kernel, Sort) else [store.place["slot"] for store in kernel.stores]
        self._read_only = tuple(buffer for slot, buffer in enumerate(buffers) if slot not in written)

    def argument(self) -> Value:
        """The next of the integers that `Stage.over` passes."""
        return self.k.parameter(self.k.index_dtype)

    @contextmanager
    def each_item(self, count: Size | Value) -> Iterator[Value]:
        """A block for the grid's first `count` work-items. It gives their number."""
        k = self.k
        number = k.group * k.group_size + k.item
        with k.when(number < (count if isinstance(count, Value) else self.scope.size(count))):
            yield number

    def finish(self) -> Stage:
        return Stage(self.k.function, self.k.group_size, self.k.local_bytes, self._read_only, self._spaces)
