"""One run's time, kernel by kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.backends.interface import Timing
from graphc.ir.elementwise import Elementwise
from graphc.ir.structured import MATMUL, Reduce
from graphc.report.explain import family, fused_ops
from graphc.schedule.buffers import Launch
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, Size, product
from graphc.tensors.attention import TILED, multiplied_inputs


@dataclass(frozen=True)
class KernelTime:
    launch: int
    family: str
    ops: str
    seconds: float
    flops: int
    bytes: int  # of the buffers that it touches, each once


@dataclass(frozen=True)
class Profile:
    """The `kernels` of one run, in order. Print it for a table."""

    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        lines = [f"{'':>4}  {'kernel':<9} {'ms':>9} {'GFLOP/s':>9} {'GB/s':>8}  ops"]
        for row in self.kernels:
            flops, traffic = (amount / max(row.seconds, 1e-9) / 1e9 for amount in (row.flops, row.bytes))
            figures = f"{row.seconds * 1e3:>9.3f} {flops:>9.1f} {traffic:>8.1f}"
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


def measured(plan: Plan, sizes: Evaluator, timings: Sequence[Timing]) -> Profile:
    def row(timing: Timing) -> KernelTime:
        launch = plan.launches[timing.launch]
        touched = sum(sizes(buffer.nbytes) for buffer in launch.buffers)
        return KernelTime(
            timing.launch, family(launch), fused_ops(launch), timing.seconds, _flops(launch, sizes), touched
        )

    return Profile([row(timing) for timing in timings])
