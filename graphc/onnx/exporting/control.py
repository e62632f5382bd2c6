"""Loops, branches and sizes from data. A body reads the values around it by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.ir.control import BRANCH, HOST_CALL, LOOP, RESULT_OF, SIZE, Region, loop_parts, types_given
from graphc.ir.dtypes import bool_, int64
from graphc.ir.node import Node
from graphc.onnx.exporting.builder import Scope, Subgraph, Value, described
from graphc.onnx.exporting.sizes import Sizes
from graphc.onnx.exporting.translation import Compact, Translation, exports
from graphc.onnx.exporting.views import flipped
from graphc.symbolic import Size

# From the round's number and its carries: whether to go on, if it decides that; the carries; what to stack.
Round = Callable[[Value, list[Value]], tuple[Value | None, list[Compact]]]


def _results(t: Translation, region: Region, arguments: Sequence[Value]) -> list[Compact]:
    inner = Translation(t.job, Sizes(t.builder, t.sizes), region.graph, arguments)
    return [Compact(inner.full(x), x.shape) for x in inner.graph.outputs]


def _loop(
    t: Translation, limit: Size | None, condition: Value | None, starts: Sequence[Compact], body: Round
) -> list[Value]:
    builder = t.builder
    with builder.inside(Scope()):
        number, going = builder.fresh("round", int64), builder.fresh("going", bool_)
        carries = [Compact(builder.fresh("carry", x.dtype), shape) for x, shape in starts]
        goes_on, results = body(number, [x.value for x in carries])
        inputs = [described(*x) for x in ((number, ()), (going, ()), *carries)]
        outputs = [builder.result(goes_on or going, ()), *(builder.result(*x) for x in results)]
        graph = builder.graph("body", inputs, outputs)
    finals = [builder.fresh("Loop", x.value.dtype) for x in results]
    # Neither is left out, since ONNX Runtime loses an empty input when it inlines a branch.
    ends = t.sizes.scalar(2**63 - 1 if limit is None else limit), condition or going.like(True)
    builder.write("Loop", [*ends, *(x.value for x in starts)], finals, body=graph)
    return finals


def counted_loop(t: Translation, count: Size, start: Compact, step: Callable[[Value, Value], Value]) -> Value:
    return _loop(t, count, None, [start], lambda at, x: (None, [Compact(step(at, x[0]), start.shape)]))[0]


@exports(LOOP)
def _scan_or_while_loop(t: Translation, node: Node) -> None:
    """A scan is a `Loop` too, since ONNX Runtime's `Scan` refuses a length of 0."""
    constants, carries, sequences = ([t.full(x) for x in part] for part in loop_parts(node, node.inputs))
    length, (region,) = node["length"], node["regions"]

    def body(number: Value, before: list[Value]) -> tuple[Value | None, list[Compact]]:
        row = t.sizes.scalar(length - 1) - number if node["reverse"] else number
        results = _results(t, region, [*constants, *before, *(x.op("Gather", row) for x in sequences)])
        return results[0].value if length is None else None, results

    starts = [Compact(x, like.shape) for x, like in zip(carries, region.graph.outputs)]
    limit, condition = (node["most"], carries[0]) if length is None else (length, None)
    t.results[node] = _loop(t, limit, condition, starts, body)


@exports(BRANCH)
def _branch(t: Translation, node: Node) -> None:
    condition, *arguments = map(t.full, node.inputs)

    def side(name: str, region: Region) -> Subgraph:
        with t.builder.inside(Scope()):
            return t.builder.graph(name, [], [t.builder.result(*x) for x in _results(t, region, arguments)])

    true, false = node["regions"]
    t.results[node] = [t.builder.fresh("If", x.dtype) for x in true.graph.outputs]
    sides = side("then", true), side("else", false)
    t.builder.write("If", [condition], t.results[node], then_branch=sides[0], else_branch=sides[1])


@exports(HOST_CALL)
def _host_call(t: Translation, node: Node) -> None:
    """The export has refused it already, and goes on to find what else it must."""
    t.results[node] = [t.builder.fresh("refused", dtype) for _, dtype in types_given(node)]


@exports(RESULT_OF)
def _result_of(t: Translation, node: Node) -> Value:
    (token,) = node.inputs
    number: int = node["number"]
    if node["kind"] == "final":
        return t.results[token][number]
    assert node["kind"] == "stack", "tracing leaves no history"
    # After no round at all, a runtime cannot know the rows' sizes.
    stack = t.results[token][token["carries"] + number]
    if not all(isinstance(size, int) for size in node.shape[1:]):
        stack = stack.op("Reshape", t.sizes.vector(node.shape), allowzero=1)
    return flipped(stack, [0]) if token["reverse"] else stack


@exports(SIZE)
def _size(t: Translation, node: Node) -> Value:
    size = t.full(node.inputs[0])
    t.sizes.define(node["dim"], size.op("Unsqueeze", [0]))
    t.builder.forbid(size < 0, f"{node['name']}: a size from data is negative")
    return size
