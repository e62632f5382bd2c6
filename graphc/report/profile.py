"""One run's time, kernel by kernel."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from graphc.backends.interface import Timing
from graphc.ir.control import types_given
from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL, Reduce
from graphc.report.explain import family, fused_ops
from graphc.schedule.buffers import Launch
from graphc.schedule.kernels import extent, loads_in, variables_under
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, Size, product, variables
from graphc.tensors.attention import TILED, multiplied_inputs
from graphc.weights.atomic import write_text


@dataclass(frozen=True)
class KernelTime:
    launch: int  # for a host call, whose family is "host", the one after it
    family: str
    ops: str
    seconds: float
    flops: int
    bytes: int  # of the parts of buffers that it touches, each once

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / max(self.seconds, 1e-9) / 1e9

    @property
    def gbps(self) -> float:
        """GB/s."""
        return self.bytes / max(self.seconds, 1e-9) / 1e9


@dataclass(frozen=True)
class Profile:
    """The `kernels` of one run, in order. Print it for a table."""

    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for Perfetto or chrome://tracing. It has the kernels end to end, without gaps."""
        starts = accumulate((row.seconds for row in self.kernels), initial=0.0)
        events = [
            {
                **{"name": row.ops, "cat": row.family, "ph": "X", "pid": 0, "tid": 0},
                **{"ts": start * 1e6, "dur": row.seconds * 1e6},
                "args": {"launch": row.launch, "GFLOP/s": row.gflops, "GB/s": row.gbps},
            }
            for start, row in zip(starts, self.kernels)
        ]
        write_text(path, json.dumps({"traceEvents": events}))

    def __repr__(self) -> str:
        lines = [f"{'':>4}  {'kernel':<9} {'ms':>9} {'GFLOP/s':>9} {'GB/s':>8}  ops"]
        for row in self.kernels:
            figures = f"{row.seconds * 1e3:>9.3f} {row.gflops:>9.1f} {row.gbps:>8.1f}"
            lines.append(f"{row.launch:>4}  {row.family:<9} {figures}  {row.ops}")
        return "\n".join([*lines, f"{'':>4}  {'total':<9} {self.seconds * 1e3:>9.3f}"])


def _flops(launch: Launch, sizes: Evaluator) -> int:
    total: Size = 0
    for node in launch.computes:
        if node.op is MATMUL:
            total += 2 * node.size * product(MATMUL.groups(node)[2])
        elif node.op in TILED:
            q, k, _, *second = multiplied_inputs(node)
            total += (2 - node["causal"]) * k.shape[-2] * sum(x.size for x in (q, node, *second[:1]))
        elif isinstance(node.op, Elementwise | Reduce):
            total += node.inputs[0].size
    return sizes(total)


def _bytes(launch: Launch, sizes: Evaluator) -> int:
    """A kernel that gathers from a table, or writes a row of a cache, touches only that much of it."""
    kernel = launch.kernel
    loops = {axis for axes in kernel.axis_groups.values() for axis in axes}
    touched: Counter[int] = Counter()
    if not any(variables(axis.extent) & loops for axis in loops):
        own_sizes = kernel.sizes_at(sizes.shape(launch.sizes))
        for load in loads_in(kernel.roots):
            moving = variables_under(load) & loops
            touched[load["slot"]] += own_sizes(extent(tuple(moving))) * load.dtype.itemsize
    wholes = (sizes(buffer.nbytes) for buffer in launch.buffers)
    return sum(min(whole, touched.get(slot, whole)) for slot, whole in enumerate(wholes))


def measured(plan: Plan, sizes: Evaluator, timings: Sequence[Timing]) -> Profile:
    """A launch in a loop has the sum of its rounds."""

    def row(number: int, own: list[Timing]) -> KernelTime:
        launch, counts = plan.launches[number], Counter(timing.sizes or sizes for timing in own).items()
        flops, nbytes = (sum(count * work(launch, at) for at, count in counts) for work in (_flops, _bytes))
        return KernelTime(
            number, family(launch), fused_ops(launch), sum(x.seconds for x in own), flops, nbytes
        )

    def host_row(number: int, call: Node, own: list[Timing]) -> KernelTime:
        given = sum(product(shape) * dtype.itemsize for shape, dtype in types_given(call))
        nbytes = sum((x.sizes or sizes)(given + sum(source.nbytes for source in call.inputs)) for x in own)
        return KernelTime(number, "host", call["function"], sum(x.seconds for x in own), 0, nbytes)

    groups: dict[tuple[int, Node | None], list[Timing]] = {}
    for timing in sorted(timings, key=lambda x: (x.launch, not x.host_call)):
        groups.setdefault((timing.launch, timing.host_call), []).append(timing)
    return Profile([host_row(at, call, own) if call else row(at, own) for (at, call), own in groups.items()])
