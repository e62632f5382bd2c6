"""What a program became: its kernels, what each fused, the rules that fired, and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphc.errors import UsageError
from graphc.ir.control import BRANCH, HOST_CALL, LOOP, SIZE
from graphc.ir.node import Node
from graphc.ir.origins import Origins
from graphc.ir.structured import CUMSUM
from graphc.ir.views import View
from graphc.passes.engine import Firing
from graphc.passes.trace import Trace
from graphc.report.flow import Flow
from graphc.report.lines import short_place
from graphc.runtime.compilation import Compilation
from graphc.schedule.buffers import Launch
from graphc.schedule.plan import Plan
from graphc.schedule.stepped_plan import Heading, SteppedPlan
from graphc.tensors.storage import HOST

if TYPE_CHECKING:
    import networkx


def _counted(names: Counter[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in names.items())


def family(launch: Launch) -> str:
    return type(launch.kernel).__name__.lower()


def _name_of(node: Node) -> str:
    return f"cum{node['reduce'].name}" if node.op is CUMSUM and node.attributes else node.op.name


def fused_ops(launch: Launch) -> str:
    """The ops of a launch; its views only if it has nothing else."""
    working = [node for node in launch.computes if not isinstance(node.op, View)] or launch.computes
    return _counted(Counter(map(_name_of, working)))


def line_of(launch: Launch, origins: Origins) -> str:
    return short_place(origins.of(launch.copies_for or launch.computes[-1]))


def rules_fired(firings: Sequence[Firing]) -> str:
    return _counted(Counter(firing.rule for firing in firings)) or "none"


def step_title(node: Node, side: int = 0) -> str:
    """Of a size from data, a host call, a loop, or one side of a branch."""
    if node.op is HOST_CALL:
        return f"call {node['function']} on the host"
    if node.op is SIZE:
        return f"read the size {node['dim']}"
    if node.op is BRANCH:
        return "else" if side else "if a condition holds"
    if node["length"] is None:
        return "while a condition holds"
    return f"for each of {node['length']} rows{', last to first' * node['reverse']}"


def headings_of(plan: Plan) -> list[Heading]:
    return plan.headings if isinstance(plan, SteppedPlan) else []


def _heading(heading: Heading, origins: Origins, on_cpu: bool) -> str:
    node, own, text = heading.node, heading.launches, step_title(heading.node, heading.side)
    if node.op in (SIZE, HOST_CALL) or (node.op is BRANCH and not on_cpu and not heading.side):
        text += ", which adds a sync"
    elif node.op is LOOP and not on_cpu and node["length"] is None:
        text += ", which adds a sync in each round"
    text += f": launches {own[0]} to {own[-1]}" if own else ""
    return f"{'':6}{'  ' * heading.depth}* {text}  [{short_place(origins.of(node))}]"


def as_text(trace: Trace, compilation: Compilation, users_firings: Sequence[Firing]) -> str:
    plan, origins = compilation.plan, compilation.origins(trace)
    distinct = len({launch.kernel for launch in plan.launches})
    lines = [f"{len(plan.launches)} launches of {distinct} kernels on {compilation.recipe.device.name}"]
    headings = headings_of(plan)
    on_cpu = compilation.recipe.device.memory is HOST
    for number, launch in enumerate(plan.launches):
        lines += [_heading(x, origins, on_cpu) for x in headings if x.launches.start == number]
        written = ", ".join(f"{buffer.dtype}{buffer.shape}" for buffer in launch.written)
        in_place = " in place" * launch.writes_state
        lines.append(f"{number:>4}  {family(launch):<9} -> {written}{in_place}  [{line_of(launch, origins)}]")
        lines.append(f"{'':6}{fused_ops(launch)}")
    lines += [_heading(x, origins, on_cpu) for x in headings if x.launches.start == len(plan.launches)]
    lines.append(f"rules fired: {rules_fired([*users_firings, *compilation.firings(trace)])}")
    lines.append(f"peak memory: {plan.peak_memory} bytes")
    return "\n".join(lines)


def source(compilation: Compilation, launch: int) -> str:
    if launch not in range(len(compilation.plan.launches)):
        raise UsageError(
            f"explain: there is no launch {launch!r}; the program has {len(compilation.plan.launches)}"
        )
    return compilation.executable.source(int(launch))


def as_networkx(trace: Trace, compilation: Compilation) -> networkx.DiGraph[int]:
    import networkx

    graph: networkx.DiGraph[int] = networkx.DiGraph()
    plan, origins = compilation.plan, compilation.origins(trace)
    flow, headings = Flow(plan, len(trace.leaves)), headings_of(plan)
    for number, launch in enumerate(plan.launches):
        graph.add_node(
            number,
            family=family(launch),
            ops=fused_ops(launch),
            line=line_of(launch, origins),
            shapes=[buffer.shape for buffer in launch.written],
            within=[step_title(x.node, x.side) for x in headings if number in x.launches],
        )
        graph.add_edges_from((writer, number) for x in flow.reads[number].values() for writer in x.writers)
    for heading, decider in zip(headings, flow.deciders):
        if heading.launches.start in graph:
            graph.add_edges_from((writer, heading.launches.start) for writer in decider.writers)
    return graph
