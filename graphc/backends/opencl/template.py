"""What a tier makes of a kernel, and the calling convention that its functions share.

A function takes the kernel's buffers, its workspaces, the run's checks if it is guarded, the run's table of
sizes, and where its own record starts in that table. So a new size changes no argument. A record holds the
count of work-groups, the count of checks if it is guarded, the kernel's dims, and the function's own
integers. Grids have one dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.hardware import GROUP, Hardware
from graphc.backends.opencl.sizes import Sizes
from graphc.codegen.conversions import in_memory
from graphc.codegen.loop_ir import Function, Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.graph import NO_FAULT
from graphc.ir.node import Node
from graphc.locks import cached_property
from graphc.schedule.kernels import ALWAYS, LOAD, Kernel, Store
from graphc.symbolic import Size

# Sizes, and what to do at them. Both are nested tuples of integers, which only their template understands.
Tuning: TypeAlias = tuple[Any, Any]


@dataclass(frozen=True)
class Setting:
    """What a lowering depends on, beside its kernel."""

    hardware: Hardware
    index_dtype: DType
    is_forced: bool = False  # the user named a tier, which then takes even work that others do faster
    is_replayed: bool = False  # by a launcher that pads grids, and that can overlap steps and form clusters
    is_guarded: bool = False  # the kernel writes state, so it must do nothing after a failed check
    tuned: tuple[Tuning, ...] = ()

    @property
    def overlaps(self) -> bool:
        return self.is_replayed and self.hardware.can_overlap


@dataclass(frozen=True, eq=False)
class Workspace:
    """A buffer that the stages of one launch share. It starts with whatever was there before."""

    dtype: DType
    count: Size | Callable[[Sizes], Size]
    is_private: bool = False  # to one call, which may write it before the call before it has ended

    def nbytes(self, sizes: Sizes) -> Size:
        return (self.count(sizes) if callable(self.count) else self.count) * self.dtype.itemsize


def workspace_store(kernel: Kernel, offset: Size, value: Node) -> Store:
    """Into the slot after the kernel's own, which `Scope.with_buffer` supplies."""
    return Store(LOAD(ALWAYS, slot=len(kernel.slots), offset=offset, shape=(), dtype=value.dtype), value)


@dataclass(frozen=True, eq=False)
class Stage:
    """One function of a lowering. It is written when its code is first needed, which a cache may spare."""

    kernel: Kernel
    setting: Setting
    write: Callable[[Template], object]
    group_size: int = GROUP
    workspaces: Sequence[Workspace] = ()  # stages of one launch that list them at one place share the buffer
    cluster: int = 1  # work-groups that run together, and reach each other's local memory
    starts_early: bool = False  # `write` calls `await_inputs` itself
    # Local memory is taken out of the L1 cache, and a compute unit gives it back only when it is idle.
    shrinks_cache: bool = False
    needs_cache: bool = False

    @cached_property
    def written(self) -> Template:
        template = Template(self)
        self.write(template)
        return template

    @property
    def function(self) -> Function:
        return self.written.k.function

    def over(self, groups: Size, *arguments: Size) -> Call:
        return Call(self, groups, arguments)


class Call(NamedTuple):
    stage: Stage
    groups: Size  # with none, the call is left out
    arguments: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Lowering:
    """All `stages` are built. At given sizes, `calls` says which run, in what order and how often."""

    stages: Sequence[Stage]
    calls: Callable[[Sizes], Sequence[Call]]
    options: Callable[[Sizes], Sequence[Tuning]] = lambda sizes: ()  # worth timing, the likeliest first

    @staticmethod
    def of_call(call: Call) -> Lowering:
        return Lowering([call.stage], lambda sizes: [call])


def lowering_of(
    kernel: Kernel,
    possible_stages: Callable[[], Sequence[Stage]],
    calls: Callable[[Sizes], Sequence[Call]],
) -> Lowering:
    """Where all sizes are fixed, only the stages that they call for are made."""
    if kernel.named_dims:
        return Lowering(possible_stages(), calls)
    return Lowering(list(dict.fromkeys(call.stage for call in calls(Sizes()))), calls)


@dataclass(frozen=True)
class Tier:
    name: str
    suits: Callable[[Hardware], bool]
    lower: Callable[[Kernel, Setting], Lowering | None]  # None leaves the kernel to the next tier
    # Takes the built program's binary, which on NVIDIA is PTX text, and gives the one to load instead.
    rewrite_binary: Callable[[bytes], bytes] | None = None


class Template:
    """One stage's function in the making."""

    def __init__(self, stage: Stage) -> None:
        kernel, self.setting = stage.kernel, stage.setting
        setting, self.hardware = self.setting, self.setting.hardware
        self.k = k = GroupBuilder(stage.group_size, setting.index_dtype)
        if self.hardware.capability:
            k.shortcuts["abs"] = partial(k.library, "without_sign")
        if (self.hardware.capability or (0, 0)) >= (8, 0):
            k.shortcuts["to_float16"] = partial(k.round_in_pairs, "f16")
            k.shortcuts["to_bfloat16"] = partial(k.round_in_pairs, "bf16")
        buffers = [k.parameter(in_memory(dtype), pointer=True) for dtype in kernel.slots]
        self.workspaces = [k.parameter(in_memory(space.dtype), pointer=True) for space in stage.workspaces]
        checks = k.parameter(dtypes.int64, pointer=True) if setting.is_guarded else None
        table = k.parameter(k.index_dtype, pointer=True)
        record = k.parameter(dtypes.int32)
        self._record = k.advance(table, k.convert(record, k.index_dtype))
        k.shortcuts["bound"] = partial(k.hidden, natural=record)
        self._taken, self._has_waited = 0, False
        self._has_private = any(space.is_private for space in stage.workspaces)
        self.groups = self.argument()
        check_count = self.argument() if setting.is_guarded else None
        self.scope = Scope(k, buffers, {dim: self.argument() for dim in kernel.dims})
        written = kernel.written_slots
        # Compilers move the loads of what they take for constant, even to before `await_inputs`.
        self.read_only = [
            table,
            *(x for at, x in enumerate(buffers) if not (at in written or setting.overlaps)),
        ]
        if setting.is_replayed and kernel.dims:
            with k.when(k.group >= self.groups):
                k.statement("leave")
        if checks is not None or not stage.starts_early:
            self.await_inputs()
            self._has_waited = True
        if checks is not None and check_count is not None:
            self._leave_after_fault(checks, check_count)

    def _leave_after_fault(self, checks: Value, count: Value) -> None:
        k = self.k
        is_sound = k.variable(k.constant(True, dtypes.bool_))
        with k.loop(0, count) as number:
            found = k.load(checks, number * (self.hardware.buffer_alignment // 8))
            is_sound.set(is_sound.get() & found.equals(NO_FAULT))
        with k.when(is_sound.get().equals(False)):
            k.statement("leave")

    def await_inputs(self) -> None:
        """Wait for the calls before this one, and let the next one start.

        Until then a work-item may only read settled buffers, and write private workspaces. A call that has
        one waits first, so that no third such call starts while the first still runs.
        """
        if self.setting.overlaps and not self._has_waited:
            steps = ["griddepcontrol.wait;", "griddepcontrol.launch_dependents;"]
            self.k.asm(" ".join(steps if self._has_private else steps[::-1]), touches_memory=True)

    def argument(self) -> Value:
        """The next of the integers that `Stage.over` passes."""
        self._taken += 1
        return self.k.load_at_start(self._record, self._taken - 1)

    @contextmanager
    def each_item(self, count: Size | Value) -> Iterator[Value]:
        """A block for the grid's first `count` work-items. It gives their number."""
        k = self.k
        number = k.group * k.group_size + k.item
        with k.when(number < (count if isinstance(count, Value) else self.scope.size(count))):
            yield number
