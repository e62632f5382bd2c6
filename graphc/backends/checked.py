"""The checked mode, `GRAPHC_CHECKED=1`: every launch runs alone, on guarded copies of its buffers.

Each copy has its value's exact size, so no neighbour in the arena and no rounding up hides a stray access.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.backends.interface import LaunchError, Outcome, Pause
from graphc.ir.dtypes import Array
from graphc.ir.graph import NO_FAULT
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator
from graphc.tensors.storage import Memory

enabled = os.environ.get("GRAPHC_CHECKED", "0") not in ("", "0")
POISON = 0xFF  # what nothing has written yet: NaN in every float

# Runs one launch on guarded copies of its buffers' bytes, and gives the bytes that it leaves in them. The two
# trials, 0 and 1, are guarded in different ways.
Trial = Callable[[int, Mapping[Buffer, Array], int], Mapping[Buffer, Array]]


class Stray(Exception):
    """What a trial caught the kernel doing, to follow the launch's name in a message."""


def name_of(buffer: Buffer, contents: Mapping[Buffer, Array]) -> str:
    return f"its buffer {list(contents).index(buffer)}, {buffer.dtype}{buffer.shape}"


def _launch(plan: Plan, number: int, before: Mapping[Buffer, Array], trial: Trial) -> Mapping[Buffer, Array]:
    first, second = (trial(number, before, side) for side in (0, 1))
    for buffer in before:
        if buffer not in plan.launches[number].written and not np.array_equal(before[buffer], first[buffer]):
            raise Stray(f"wrote to {name_of(buffer, before)}, which it may only read")
        if not np.array_equal(first[buffer], second[buffer]):
            raise Stray(f"read outside its buffers: what lies there changed {name_of(buffer, before)}")
    return first


def run(
    plan: Plan,
    sizes: Evaluator,
    memory: Memory,
    arguments: Sequence[Any],
    fed: Mapping[int, Any],
    fetch: bool,
    trial: Trial,
    pause: Pause | None,
) -> Outcome:
    """A whole run. Values wait on the host between launches, and no argument is written in place."""
    table, values = plan.table, dict[Buffer, Array]()
    last_use = {buffer: launch for launch in table.launches for buffer in launch.buffers}
    faults = [NO_FAULT] * len(plan.graph.checks)

    def bytes_of(buffer: Buffer) -> Array:
        if buffer in values:
            return values[buffer]
        if buffer.home is Home.ARGUMENT:
            argument = fed[buffer.number] if buffer.number in fed else arguments[buffer.number]
            return memory.download(argument).ravel().view(np.uint8)
        return np.full(sizes(buffer.nbytes), POISON, np.uint8)

    def array_of(buffer: Buffer) -> Array:
        shape, dtype = buffer.as_result
        return bytes_of(buffer).copy().view(dtype).reshape(sizes.shape(shape))

    for number, launch in enumerate(table.launches):
        if pause:
            pause()
        if launch.writes_state and any(index != NO_FAULT for index in faults):
            break
        try:
            after = _launch(plan, number, {buffer: bytes_of(buffer) for buffer in launch.buffers}, trial)
        except Stray as stray:
            raise LaunchError(f"checked mode: kernel {number}{sizes.place} {stray}", launch) from None
        for buffer in launch.written:
            values[buffer] = after[buffer]
            if buffer.home is Home.CHECK:
                faults[buffer.number] = int(array_of(buffer))
        for buffer in launch.buffers:
            if buffer.home is Home.ARENA and last_use[buffer] is launch:
                values.pop(buffer, None)
    outputs = [array_of(buffer) if fetch else memory.upload(array_of(buffer)) for buffer in table.outputs]
    return Outcome(outputs, [memory.upload(array_of(buffer)) for buffer in table.updates], faults)
