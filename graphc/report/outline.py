"""A graph as a column of rows, each after those that it reads: its ops as written, or its kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node, Origin
from graphc.ir.origins import Origins
from graphc.ir.sources import ARGUMENT, CONSTANT, FORMULA, value_of
from graphc.ir.structured import MATMUL, Reduce
from graphc.ir.views import BROADCAST, CONCAT, PACKED, RELABEL, RESHAPE, View, only_unit_axes_differ
from graphc.passes.trace import Trace
from graphc.report.explain import family
from graphc.report.lines import code_at, full_place
from graphc.schedule.buffers import Buffer, Home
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

    @property
    def signature(self) -> Hashable:
        """What the rows of two layers have in common."""
        name = "" if self.kind in ("input", "output") else self.name
        return self.kind, name, self.type, self.options, tuple(op.signature for op in self.ops)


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
    if number >= len(trace.leaves):
        return "prepared weight"
    storage = trace.leaves[number]["storage"]
    is_state = number in trace.graph.updated and not storage.trainable
    return str(storage.name or ("random key" if storage.random else "state" if is_state else "weight"))


def _operand(trace: Trace, node: Node) -> str:
    while _is_plumbing(node):
        node = node.inputs[0]
    if node.op is CONSTANT or node.op is FORMULA:
        return f"{value_of(node):.6g}" if node.op is CONSTANT else str(node["formula"])
    return f"{_argument(trace, node['number']) if node.op is ARGUMENT else node.op.name}: {_type(node)}"


def _op_row(trace: Trace, node: Node, origin: Origin) -> Row:
    options = {
        name: value
        for name, value in node.attributes.items()
        if name not in ("shape", "dtype", "number", "bits") and not isinstance(value, Node)
    }
    return Row(
        _kind(node),
        _argument(trace, node["number"]) if node.op is ARGUMENT else node.op.name,
        _type(node),
        operands=[_operand(trace, source) for source in node.inputs],
        options=", ".join(f"{name}={value}" for name, value in options.items()),
        place=full_place(origin),
        code=code_at(origin),
    )


def _input_row(trace: Trace, number: int) -> Row:
    leaf, origin = trace.leaves[number], trace.leaf_origins[number]
    return Row("input", leaf["storage"].name, _type(leaf), place=full_place(origin), code=code_at(origin))


def _is_input(trace: Trace, number: int) -> bool:
    return number < len(trace.leaves) and bool(trace.leaves[number]["storage"].name)


def _distinct(rows: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(rows))


def _in_reading_order(roots: Sequence[Node]) -> list[Node]:
    """The longest chain first, so that an op's side inputs stand right above it."""
    depth: dict[Node, int] = {}
    for node in walk(roots):
        depth[node] = 1 + max(map(depth.__getitem__, node.inputs), default=0)
    return postorder(roots, lambda node: sorted(node.inputs, key=lambda source: -depth[source]))


def _with_shared_work_first(rows: Sequence[Row]) -> list[Row]:
    """A mask that every layer reads would stand inside the first layer, and keep that one from folding."""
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


def written_rows(trace: Trace, output_names: Sequence[str]) -> list[Row]:
    """Weights, constants and views of them get no rows: they are notes on the ops that read them."""
    graph = trace.graph
    rows: list[Row] = []
    row_of: dict[Node, int] = {}
    notes: dict[Node, str] = {}
    updates = dict(zip(graph.updates, graph.updated))
    for node in _in_reading_order(graph.outputs + graph.updates):
        reads = _distinct(row_of[source] for source in node.inputs if source in row_of)
        if node.op is ARGUMENT and _is_input(trace, node["number"]):
            row = _input_row(trace, node["number"])
        elif node in updates or (
            node.inputs and not (_is_plumbing(node) if reads else isinstance(node.op, View))
        ):
            row = _op_row(trace, node, trace.origins.of(node))
            row.reads = reads
            written = [f"updates {_argument(trace, updates[node])}"] if node in updates else []
            row.note = ", ".join([*(notes[source] for source in node.inputs if source in notes), *written])
        else:
            if reads:
                row_of[node] = reads[0]
            else:
                notes[node] = (
                    notes[node.inputs[0]] if node.inputs else _operand(trace, node).partition(":")[0]
                )
            continue
        row_of[node] = len(rows)
        rows.append(row)
    rows += [
        Row("output", name, _type(node), notes.get(node, ""), [row_of[node]] if node in row_of else [])
        for name, node in zip(output_names, graph.outputs)
    ]
    return _with_shared_work_first(rows)


def kernel_rows(plan: Plan, origins: Origins, trace: Trace, output_names: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    writers: dict[Buffer, int] = {}
    checks = set(plan.graph.checks)

    def operand(buffer: Buffer) -> str:
        if buffer.home is Home.ARGUMENT:
            return f"{_argument(trace, buffer.number)}: {_type(buffer)}"
        return f"kernel {rows[writers[buffer]].launch}: {_type(buffer)}"

    for number, launch in enumerate(plan.launches):
        for buffer in launch.buffers:
            if buffer.home is Home.ARGUMENT and buffer not in writers and _is_input(trace, buffer.number):
                writers[buffer] = len(rows)
                rows.append(_input_row(trace, buffer.number))
        nodes = [node for node in launch.computes if not _is_plumbing(node)] or launch.computes
        ops = [_op_row(trace, node, origins.of(node)) for node in nodes]
        kinds = {op.kind for op in ops}
        rows.append(
            Row(
                next(kind for kind in ("attention", "product", "reduction", "op", "view") if kind in kinds),
                family(launch),
                ", ".join(dict.fromkeys(map(_type, launch.written))),
                "in place" if launch.writes_state else "checks indices" * (not checks.isdisjoint(nodes)),
                _distinct(writers[buffer] for buffer in launch.buffers if buffer in writers),
                [operand(x) for x in launch.buffers if x in writers or x.home is Home.ARGUMENT],
                place=ops[-1].place,
                code=ops[-1].code,
                ops=ops,
                launch=number,
            )
        )
        writers |= dict.fromkeys(launch.written, len(rows) - 1)
    rows += [
        Row("output", name, _type(buffer), reads=[writers[buffer]] if buffer in writers else [])
        for name, buffer in zip(output_names, plan.table.outputs)
    ]
    return _with_shared_work_first(rows)
