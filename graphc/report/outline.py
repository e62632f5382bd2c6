"""A graph as a column of rows, each after those that it reads: its ops as written, or its kernels."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from graphc.ir.control import HOST_CALL, LOOP, PLACEHOLDER, RESULT_OF, SIZE, Control
from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node, Origin
from graphc.ir.origins import Origins
from graphc.ir.sources import ARGUMENT, CONSTANT, FORMULA, value_of
from graphc.ir.structured import MATMUL, Reduce
from graphc.ir.views import BROADCAST, CONCAT, PACKED, RELABEL, RESHAPE, View, only_unit_axes_differ
from graphc.passes.trace import Trace
from graphc.report.explain import family, headings_of, step_title
from graphc.report.flow import Flow, Supply
from graphc.report.lines import code_at, full_place
from graphc.schedule.buffers import Buffer
from graphc.schedule.plan import Plan
from graphc.tensors.attention import TILED

_SHARED_BY = 4  # layers


@dataclass
class Row:
    kind: str  # which decides its colour
    name: str
    type: str
    note: str = ""
    reads: list[int] = field(default_factory=list)  # earlier rows
    operands: list[str] = field(default_factory=list)
    options: str = ""
    place: str = ""
    code: str = ""  # the text of the line at `place`
    ops: list[Row] = field(default_factory=list)  # of a kernel
    launch: int | None = None
    depth: int = 0  # the loops and branches around it

    @property
    def signature(self) -> Hashable:
        """What the rows of two layers have in common."""
        name = "" if self.kind in ("input", "output") else self.name
        return self.kind, name, self.depth, self.type, self.options, tuple(op.signature for op in self.ops)


def _type(value: Node | Buffer) -> str:
    return f"{value.dtype}[{', '.join(map(str, value.shape))}]"


def _is_plumbing(node: Node) -> bool:
    """Part of how an op takes its operands, rather than something that a user wrote."""
    return node.op in (BROADCAST, RELABEL, CHECK_INDEX, PACKED) or (
        node.op is RESHAPE and only_unit_axes_differ(node)
    )


def _kind(node: Node) -> str:
    if isinstance(node.op, View) or node.op is CONCAT:
        return "view"
    if node.op is MATMUL or node.op in TILED:
        return "product" if node.op is MATMUL else "attention"
    return (
        "reduction"
        if isinstance(node.op, Reduce) or {"axes", "has_weight"} & node.attributes.keys()
        else "op"
    )


def _argument(trace: Trace, number: int) -> str:
    storage = trace.leaves[number]["storage"]
    is_state = number in trace.graph.updated and not storage.trainable
    return str(storage.name or ("random key" if storage.random else "state" if is_state else "weight"))


def _name(trace: Trace, node: Node, supplies: Sequence[Supply] | None) -> str:
    """`supplies` are those of the arguments of the step that the node is in."""
    if node.op is not ARGUMENT:
        return str(node["name"]) if node.op is PLACEHOLDER else node.op.name
    if supplies is None:
        return _argument(trace, node["number"])
    return _supplier(trace, supplies[node["number"]] if node["number"] < len(supplies) else Supply())


def _supplier(trace: Trace, supply: Supply) -> str:
    if supply.writers:
        return f"kernel {', '.join(map(str, supply.writers))}"
    return "prepared weight" if supply.argument is None else _argument(trace, supply.argument)


def _operand(trace: Trace, node: Node, supplies: Sequence[Supply] | None = None) -> str:
    while _is_plumbing(node):
        node = node.inputs[0]
    if node.op is CONSTANT or node.op is FORMULA:
        return f"{value_of(node):.6g}" if node.op is CONSTANT else str(node["formula"])
    return f"{_name(trace, node, supplies)}: {_type(node)}"


def _op_row(trace: Trace, node: Node, origin: Origin, supplies: Sequence[Supply] | None = None) -> Row:
    options = {
        name: value
        for name, value in node.attributes.items()
        if name not in ("shape", "dtype", "number", "bits") and not isinstance(value, Node)
    }
    return Row(
        _kind(node),
        _name(trace, node, supplies),
        _type(node),
        operands=[_operand(trace, source, supplies) for source in node.inputs],
        options=", ".join(f"{name}={value}" for name, value in options.items()),
        place=full_place(origin),
        code=code_at(origin),
    )


def _step_row(node: Node, side: int, origin: Origin, reads: list[int]) -> Row:
    return Row(
        "step", step_title(node, side), "", reads=reads, place=full_place(origin), code=code_at(origin)
    )


def _input_row(trace: Trace, number: int) -> Row:
    leaf, origin = trace.leaves[number], trace.leaf_origins[number]
    return Row("input", leaf["storage"].name, _type(leaf), place=full_place(origin), code=code_at(origin))


def _is_input(trace: Trace, number: int) -> bool:
    return bool(trace.leaves[number]["storage"].name)


def _distinct(rows: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(rows))


def _in_reading_order(roots: Sequence[Node], stop: Container[Node]) -> list[Node]:
    """The longest chain first, so that an op's side inputs stand right above it."""
    depth: dict[Node, int] = {}
    for node in walk(roots, stop):
        depth[node] = 0 if node in stop else 1 + max(map(depth.__getitem__, node.inputs), default=0)
    return postorder(
        roots, lambda x: () if x in stop else sorted(x.inputs, key=lambda source: -depth[source])
    )


def _with_shared_work_first(rows: Sequence[Row]) -> list[Row]:
    """A mask that every layer reads would stand inside the first layer, and keep that one from folding."""
    if any(row.kind == "step" for row in rows):  # no row may leave its body
        return list(rows)
    depths: list[int] = []
    read_at: dict[tuple[int, Hashable], set[int]] = {}  # the depths at which like rows read a row
    for row in rows:
        depths.append(1 + max((depths[source] for source in row.reads), default=0))
        for source in row.reads:
            read_at.setdefault((source, row.signature), set()).add(depths[-1])
    shared = sorted({source for (source, _), at in read_at.items() if len(at) >= _SHARED_BY})
    order = postorder([*shared, *range(len(rows))], lambda at: rows[at].reads)
    moved = {old: new for new, old in enumerate(order)}
    return [replace(rows[at], reads=[moved[source] for source in rows[at].reads]) for at in order]


class _Written:
    """The rows of a graph or a body. Weights, constants and views of them are notes on their readers."""

    def __init__(self, trace: Trace, rows: list[Row], depth: int = 0) -> None:
        self._trace, self._rows, self._depth = trace, rows, depth
        self._updates = dict(zip(trace.graph.updates, trace.graph.updated))
        self.row_of: dict[Node, int] = {}
        self.notes: dict[Node, str] = {}
        self._ends: dict[Node, list[int]] = {}  # of a loop or a branch: its headings, and its bodies' results

    def _append(self, row: Row) -> int:
        self._rows.append(replace(row, depth=row.depth + self._depth))
        return len(self._rows) - 1

    def reads(self, nodes: Iterable[Node]) -> list[int]:
        return _distinct(self.row_of[node] for node in nodes if node in self.row_of)

    def add(self, roots: Sequence[Node]) -> None:
        known = {*self.row_of, *self.notes}
        for node in _in_reading_order(roots, known):
            if node.op is HOST_CALL:
                row = _step_row(node, 0, self._trace.origins.of(node), self.reads(node.inputs))
                self._ends[node] = [self._append(row)]
            elif isinstance(node.op, Control):
                self._ends[node] = [x for side in range(len(node["regions"])) for x in self._body(node, side)]
            elif node not in known:
                self._add(node)

    def _add(self, node: Node) -> None:
        trace, notes, reads = self._trace, self.notes, self.reads(node.inputs)
        origin = trace.origins.of(node)
        if node.op is ARGUMENT and _is_input(trace, node["number"]):
            row = _input_row(trace, node["number"])
        elif node.op is SIZE:
            row = _step_row(node, 0, origin, reads)
        elif node in self._updates or (
            node.inputs and not (_is_plumbing(node) if reads else isinstance(node.op, View))
        ):
            row = _op_row(trace, node, origin)
            row.reads = self._ends[node.inputs[0]] if node.op is RESULT_OF else reads
            written = [f"updates {_argument(trace, self._updates[node])}"] if node in self._updates else []
            row.note = ", ".join([*(notes[source] for source in node.inputs if source in notes), *written])
        else:
            if reads:
                self.row_of[node] = reads[0]
            else:
                notes[node] = (
                    notes[node.inputs[0]] if node.inputs else _operand(trace, node).partition(":")[0]
                )
            return
        self.row_of[node] = self._append(row)

    def _body(self, token: Node, side: int) -> list[int]:
        origins, region = self._trace.origins, token["regions"][side]
        is_loop = token.op is LOOP
        heading = self._append(
            _step_row(token, side, origins.of(token), self.reads(token.inputs[: not is_loop]))
        )
        inner, values = _Written(self._trace, self._rows, self._depth + 1), list(token.inputs[not is_loop :])
        inner.row_of, inner.notes = dict(self.row_of), dict(self.notes)
        for at in range(token["constants"], len(values)) if is_loop else ():
            name, like = (
                "carry" if at < token["constants"] + token["carries"] else "row",
                region.arguments[at],
            )
            row = Row("argument", name, _type(like), self.notes.get(values[at], ""), self.reads([values[at]]))
            values[at] = PLACEHOLDER(serial=len(self._rows), name=name, shape=like.shape, dtype=like.dtype)
            inner.row_of[values[at]] = inner._append(row)
        graph = origins.following(region.inlined, values)
        inner.add(graph.sizes + graph.outputs)
        return [heading, *inner.reads(graph.outputs)]


def written_rows(trace: Trace, output_names: Sequence[str]) -> list[Row]:
    graph, rows = trace.graph, list[Row]()
    written = _Written(replace(trace, origins=Origins(trace.origins)), rows)
    written.add(graph.sizes + graph.outputs + graph.updates + graph.checks[len(trace.checks) :])
    rows += [
        Row("output", name, _type(node), written.notes.get(node, ""), written.reads([node]))
        for name, node in zip(output_names, graph.outputs)
    ]
    return _with_shared_work_first(rows)


def kernel_rows(plan: Plan, origins: Origins, trace: Trace, output_names: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    input_rows: dict[int, int] = {}
    launch_rows: list[int] = []
    flow, headings, checks = Flow(plan, len(trace.leaves)), headings_of(plan), set(plan.graph.checks)

    def reads(supplies: Iterable[Supply]) -> list[int]:
        found = []
        for writers, argument in supplies:
            if argument is not None and argument not in input_rows and _is_input(trace, argument):
                input_rows[argument] = len(rows)
                rows.append(_input_row(trace, argument))
            found += [input_rows[argument]] if argument in input_rows else [launch_rows[x] for x in writers]
        return _distinct(found)

    for number, launch in enumerate(plan.launches):
        for heading, decider in zip(headings, flow.deciders):
            if heading.launches.start == number:
                reads(x for at in heading.launches for x in flow.reads[at].values() if not x.writers)
                row = _step_row(heading.node, heading.side, origins.of(heading.node), reads([decider]))
                rows.append(replace(row, depth=heading.depth))
        nodes = [node for node in launch.computes if not _is_plumbing(node)] or launch.computes
        ops = [
            _op_row(trace, node, origins.of(launch.copies_for or node), flow.arguments[number])
            for node in nodes
        ]
        kinds, sources = {op.kind for op in ops}, reads(flow.reads[number].values())
        launch_rows.append(len(rows))
        rows.append(
            Row(
                next(kind for kind in ("attention", "product", "reduction", "op", "view") if kind in kinds),
                family(launch),
                ", ".join(dict.fromkeys(map(_type, launch.written))),
                "in place" if launch.writes_state else "checks indices" * (not checks.isdisjoint(nodes)),
                sources,
                [f"{_supplier(trace, x)}: {_type(buffer)}" for buffer, x in flow.reads[number].items()],
                place=ops[-1].place,
                code=ops[-1].code,
                ops=ops,
                launch=number,
                depth=sum(number in heading.launches for heading in headings),
            )
        )
    for name, buffer, supply in zip(output_names, plan.table.outputs, flow.outputs):
        rows.append(Row("output", name, _type(buffer), reads=reads([supply])))
    return _with_shared_work_first(rows)
