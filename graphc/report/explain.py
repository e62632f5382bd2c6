"""What a program became: its kernels, what each fused, the rules that fired, and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphc.errors import UsageError
from graphc.ir.control import BRANCH, SIZE
from graphc.ir.origins import Origins
from graphc.ir.views import View
from graphc.passes.engine import Firing
from graphc.passes.trace import Trace
from graphc.report.lines import short_place
from graphc.runtime.compilation import Compilation
from graphc.schedule.buffers import Buffer, Launch
from graphc.schedule.plan import Plan
from graphc.schedule.stepped_plan import Heading, SteppedPlan
from graphc.tensors.storage import HOST

if TYPE_CHECKING:
    import networkx


def _counted(names: Counter[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in names.items())


def family(launch: Launch) -> str:
    return type(launch.kernel).__name__.lower()


def fused_ops(launch: Launch) -> str:
    """The ops of a launch; its views only if it has nothing else."""
    working = [node for node in launch.computes if not isinstance(node.op, View)] or launch.computes
    return _counted(Counter(node.op.name for node in working))


def line_of(launch: Launch, origins: Origins) -> str:
    return short_place(origins.of(launch.computes[-1]))


def rules_fired(firings: Sequence[Firing]) -> str:
    return _counted(Counter(firing.rule for firing in firings)) or "none"


def _heading(heading: Heading, origins: Origins, on_cpu: bool) -> str:
    node, waits = heading.node, "" if on_cpu else ", which adds a sync"
    if node.op is SIZE:
        text = f"read the size {node['dim']}, which adds a sync"
    elif node.op is BRANCH:
        text = "else" if heading.side else f"if a condition holds{waits}"
    elif node["length"] is None:
        text = f"while a condition holds{waits}{waits and ' in each round'}"
    else:
        text = f"for each of {node['length']} rows{', last to first' * node['reverse']}"
    own = heading.launches
    text += f": launches {own[0]} to {own[-1]}" if own else ""
    return f"{'':6}{'  ' * heading.depth}* {text}  [{short_place(origins.of(node))}]"


def as_text(trace: Trace, compilation: Compilation, users_firings: Sequence[Firing]) -> str:
    plan, origins = compilation.plan, compilation.origins(trace)
    distinct = len({launch.kernel for launch in plan.launches})
    lines = [f"{len(plan.launches)} launches of {distinct} kernels on {compilation.recipe.device.name}"]
    headings = plan.headings if isinstance(plan, SteppedPlan) else []
    on_cpu = compilation.recipe.device.memory is HOST
    for number, launch in enumerate(plan.launches):
        lines += [_heading(x, origins, on_cpu) for x in headings if x.launches.start == number]
        written = ", ".join(f"{buffer.dtype}{buffer.shape}" for buffer in launch.written)
        in_place = " in place" * launch.writes_state
        lines.append(f"{number:>4}  {family(launch):<9} -> {written}{in_place}  [{line_of(launch, origins)}]")
        lines.append(f"{'':6}{fused_ops(launch)}")
    lines.append(f"rules fired: {rules_fired([*users_firings, *compilation.firings(trace)])}")
    lines.append(f"peak memory: {plan.peak_memory} bytes")
    return "\n".join(lines)


def source(compilation: Compilation, launch: int) -> str:
    if launch not in range(len(compilation.plan.launches)):
        raise UsageError(
            f"explain: there is no launch {launch!r}; the program has {len(compilation.plan.launches)}"
        )
    return compilation.executable.source(int(launch))


def as_networkx(plan: Plan, origins: Origins) -> networkx.DiGraph[int]:
    import networkx

    graph: networkx.DiGraph[int] = networkx.DiGraph()
    writers: dict[Buffer, list[int]] = {}
    for number, launch in enumerate(plan.launches):
        shapes = [buffer.shape for buffer in launch.written]
        graph.add_node(
            number, family=family(launch), ops=fused_ops(launch), line=line_of(launch, origins), shapes=shapes
        )
        for buffer in launch.buffers:
            # The writers of one buffer's parts follow each other, and its readers follow them all.
            earlier = writers.get(buffer, [])[-1:] if buffer in launch.written else writers.get(buffer, [])
            graph.add_edges_from((writer, number) for writer in earlier)
        for buffer in launch.written:
            writers.setdefault(buffer, []).append(number)
    return graph
