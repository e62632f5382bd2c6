"""Loops, branches, calls on the host, and sizes that data decides.

The first three have several results, so such a node is only a token, and `RESULT_OF` picks each one. A body
is a `Region`: a closed graph, which takes all that it uses from outside as arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Literal, NamedTuple
from weakref import ref

from graphc.ir import dtypes
from graphc.ir.checks import expect, in_int64
from graphc.ir.forms import Saved, at_least
from graphc.ir.graph import Graph, Item, postorder, replace, walk
from graphc.ir.host import HOST_FUNCTIONS
from graphc.ir.node import UNKNOWN, Node, Op, Origin, Type, on_behalf_of
from graphc.ir.origins import History, Origins, origins_in
from graphc.ir.retention import Retention
from graphc.ir.sources import ARGUMENT, REQUIRE, Source
from graphc.locks import cached_property, fork_waits_for
from graphc.symbolic import Dim, Fact, Shape, Size, dim, variables
from graphc.weak import WeakKeys

# A carry after the last round, or a branch's result; a further result of each round; each round's carry.
Kind = Literal["final", "stack", "history"]


@dataclass(frozen=True)
class Region:
    arguments: tuple[Node, ...]  # ARGUMENT nodes, by number
    graph: Graph

    def __reduce__(self) -> tuple[object, ...]:
        return Region, (self.arguments, self.graph)

    @cached_property
    def dims(self) -> frozenset[Dim]:
        """Those that it uses, and does not define itself."""
        required = frozenset(x for fact, _ in self.graph.requirements for x in fact.dims)
        return required.union(*map(dims_of, walk(self.graph.roots))).difference(self.graph.defined)

    def inlined(self, values: Sequence[Node]) -> Graph:
        """Its graph, over these values in place of its arguments."""
        return self.graph.with_roots(
            replace(self.graph.roots, dict(zip(self.arguments, values, strict=True)))
        )

    @staticmethod
    def over(values: Sequence[Node], graph: Graph) -> Region:
        """The graph, with arguments in place of these values."""
        arguments = tuple(ARGUMENT.like(x, number=at) for at, x in enumerate(values))
        return Region(arguments, graph.with_roots(replace(graph.roots, dict(zip(values, arguments)))))


class Control(Op):
    """Its `regions` attribute holds its bodies, if it has any. They take the same arguments."""

    takes_complex = True

    def infer(self, node: Node) -> Type:
        return (), dtypes.uint8


def _types(nodes: Iterable[Node]) -> list[Type]:
    return [(node.shape, node.dtype) for node in nodes]


def _check_edge(region: Region, given: Sequence[Type]) -> None:
    expect(_types(region.arguments) == given, "its body's arguments are not like its inputs")
    are_numbered = (x.op is ARGUMENT and x["number"] == at for at, x in enumerate(region.arguments))
    expect(all(are_numbered), "its body's arguments are out of order")
    crossing = variables(*(size for x in (*region.arguments, *region.graph.outputs) for size in x.shape))
    expect(crossing.isdisjoint(region.graph.defined), "a size that its body defines is used outside it")


class _Loop(Control):
    saved = Saved(
        at_least(0),
        regions="regions",
        constants="count",
        carries="count",
        length="optional size",
        reverse="flag",
        most="optional size",
    )

    def check(
        self,
        *inputs: Node,
        regions: Sequence[Region],
        constants: int,
        carries: int,
        length: Size | None,
        reverse: bool,
        most: Size | None,
    ) -> None:
        expect(len(regions) == 1, "it needs one body")
        expect(constants + carries <= len(inputs), "it has too few inputs")
        whole, sequences = _types(inputs[: constants + carries]), inputs[constants + carries :]
        carried, results = whole[constants:], _types(regions[0].graph.outputs)
        expect(all(x.shape[:1] == (length,) for x in sequences), "a sequence does not have one row a round")
        _check_edge(regions[0], whole + [(x.shape[1:], x.dtype) for x in sequences])
        expect(results[:carries] == carried, "a carry changes its shape or dtype")
        if length is None:
            expect(carried[:1] == [((), dtypes.bool_)], "its condition is no bool scalar")
            expect(len(results) == carries and not reverse, "it needs a length to stack or go in reverse")

    def bounds(self, *inputs: Node, length: Size | None, **attributes: object) -> Iterator[Fact]:
        if length is not None:
            yield 0, "<=", length
            yield from in_int64(length)


class _Branch(Control):
    saved = Saved(at_least(1), regions="regions")

    def check(self, condition: Node, *inputs: Node, regions: Sequence[Region]) -> None:
        expect(_types([condition]) == [((), dtypes.bool_)], "its condition is no bool scalar")
        expect(len(regions) == 2, "it needs two bodies")
        for region in regions:
            _check_edge(region, _types(inputs))
        true, false = (_types(region.graph.outputs) for region in regions)
        expect(true == false, "its bodies' results differ in number, shape or dtype")


class _HostCall(Control):
    saved = Saved(
        at_least(1), function="text", regions="regions", serial="count", texts="texts", places="places"
    )

    def check(
        self, *inputs: Node, function: str, regions: Sequence[Region], serial: int, **words: object
    ) -> None:
        expect(function in HOST_FUNCTIONS, f"there is no host function {function!r:.60}")
        expect(not regions, "it has a body")
        HOST_FUNCTIONS[function].results(*inputs, **words)


class _ResultOf(Source):
    saved = Saved(1, kind="text", number="count", shape="sizes", dtype="dtype")

    def check(self, token: Node, kind: Kind, number: int, shape: Shape, dtype: dtypes.DType) -> None:
        expect(isinstance(token.op, Control), "its input is no loop or branch, and no host call")
        results = len(types_given(token))
        counts = {"final": token["carries"] if token.op is LOOP else results}
        if token.op is LOOP and token["length"] is not None:
            counts |= {"stack": results - token["carries"], "history": token["carries"]}
        expect(number < counts.get(kind, 0), f"its {token.op.name} has no such result")
        expect((shape, dtype) == _result_type(token, kind, number), "it is not like that result")


class _Size(Op):
    saved = Saved(1, dim="size", name="text", most="optional size")

    def check(self, scalar: Node, dim: Size, name: str, most: Size | None) -> None:
        expect(_types([scalar]) == [((), dtypes.int64)], "its input is no int64 scalar")
        expect(variables(dim) == {dim}, "what it defines is no dim")


# (*constants, *carries, *sequences), with the counts of the first two as attributes. In each round the body
# takes the constants, the carries and one row of each sequence. It gives the new carries, and then values to
# stack. There are `length` rounds, last row first if `reverse`. With no `length`, rounds go on while the
# first carry is true, and there is no sequence or stack; a gradient then needs the bound `most`.
LOOP = _Loop("loop")
# (condition, *arguments): the results of the first region if the condition is true, and else of the second.
BRANCH = _Branch("branch")
# (*inputs): the results of the `HostFunction` whose name is `function`. `texts` and `places` are what it may
# say. Calls that are made for their effect go in the order of their `serial`s; for the others that is 0.
HOST_CALL = _HostCall("host_call")
RESULT_OF = _ResultOf("result_of")  # (token): its result of this `kind` and `number`
# (scalar): gives its `dim` that value, which is at most `most` where that is known. `name` is for messages.
SIZE = _Size("size")
PLACEHOLDER = Source("placeholder")  # a body's argument, with a `serial`, while the user's function runs


def is_step(node: Node) -> bool:
    """Whether it has no value of its own, and a run stops for it."""
    return node.op is SIZE or isinstance(node.op, Control)


def loop_parts(loop: Node, values: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
    """Its inputs or its body's arguments, as constants, carries and sequences."""
    first, second = loop["constants"], loop["constants"] + loop["carries"]
    return list(values[:first]), list(values[first:second]), list(values[second:])


def types_given(token: Node) -> Sequence[Type]:
    """By its bodies, or by its host function."""
    if token.op is HOST_CALL:
        function = HOST_FUNCTIONS[token["function"]]
        return function.results(*token.inputs, texts=token["texts"], places=token["places"])
    return _types(token["regions"][0].graph.outputs)


def _result_type(token: Node, kind: Kind, number: int) -> Type:
    shape, dtype = types_given(token)[number + (token["carries"] if kind == "stack" else 0)]
    return shape if kind == "final" else (token["length"], *shape), dtype


def result_of(token: Node, kind: Kind, number: int) -> Node:
    shape, dtype = _result_type(token, kind, number)
    return RESULT_OF(token, kind=kind, number=number, shape=shape, dtype=dtype)


def dims_of(node: Node) -> frozenset[Dim]:
    """The dims that must have values before it is worked out."""
    if node.op is SIZE:
        return frozenset() if node["most"] is None else variables(node["most"])
    if node.op is REQUIRE:
        return variables(*node.shape).union(node["requirement"].dims)
    own = variables(*node.formulas)
    return own.union(*(region.dims for region in node["regions"])) if isinstance(node.op, Control) else own


def deep_walk(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """`walk`, and then the nodes of all bodies."""
    order = walk(roots, stop)
    inner = [
        x.graph.roots
        for node in order
        if isinstance(node.op, Control) and node not in stop
        for x in node["regions"]
    ]
    return order + deep_walk(chain.from_iterable(inner)) if inner else order


def walk_with_sizes(
    roots: Iterable[Node],
    size_of: Callable[[Dim], Node | None],
    is_leaf: Callable[[Node], bool] | None = None,
) -> list[Node]:
    """`walk`, where a node also needs the `SIZE` nodes of its dims."""

    def needs(node: Node) -> Iterable[Node]:
        if is_leaf and is_leaf(node):
            return ()
        return *node.inputs, *filter(None, map(size_of, sorted(dims_of(node), key=str)))

    return postorder(roots, needs)


class _Definition(NamedTuple):
    scalar: Node
    name: str
    most: Size | None
    history: History  # of the scalar
    origin: Origin  # the line that made a size of it


class _Definitions:
    """A dim is a plain value in shapes, so in a graph that users hold no edge leads to what defines it."""

    def __init__(self) -> None:
        self._lock, self._serials = fork_waits_for(), count()
        self._of_dim: WeakKeys[Dim, _Definition] = WeakKeys()
        self._of_scalar: WeakKeys[Node, ref[Dim]] = WeakKeys()
        self._retention = Retention()
        self.exist = False

    def new_dim(self, name: str) -> Dim:
        return dim(f"{name}@{next(self._serials)}")

    def define(self, size: Node, origin: Origin) -> None:
        """Note what a `SIZE` node says of a `new_dim`."""
        self._retention.count(size.inputs[0])
        self.exist = True
        self._of_dim[size["dim"]] = _Definition(size.inputs[0], size["name"], size["most"], None, origin)

    def dim_for(
        self, scalar: Node, name: str, most: Size | None, history: History = None, origin: Origin = UNKNOWN
    ) -> Dim:
        """Equal scalars give one dim, so `x[mask]` and `y[mask]` have one length."""
        self._retention.count(scalar)
        with self._lock:
            known = self._of_scalar.get(scalar)
            if (found := known() if known else None) is None:
                found, self.exist = self.new_dim(name), True
                self._of_dim[found] = _Definition(scalar, name, most, history, origin)
                self._of_scalar[scalar] = ref(found)
            else:  # the first name and lines may be those of a program that is gone
                self._of_dim[found] = self._of_dim[found]._replace(name=name, history=history, origin=origin)
            return found

    def defines(self, variable: Dim) -> bool:
        return variable in self._of_dim

    def size_of(self, variable: Dim) -> Node | None:
        if (found := self._of_dim.get(variable)) is None:
            return None
        with on_behalf_of(found.scalar):
            return SIZE(found.scalar, dim=variable, name=found.name, most=found.most)

    def sizes_under(self, roots: Iterable[Node]) -> list[Node]:
        """The `SIZE` nodes that they need, each after its own needs."""
        return [x for x in walk_with_sizes(roots, self.size_of) if x.op is SIZE] if self.exist else []

    def with_lines(self, origins: Origins) -> Origins:
        """The table, which learns the lines that built its nodes' sizes."""
        pending, seen = list(origins) if self.exist else [], set[Dim]()
        while pending:
            for variable in dims_of(user := pending.pop()) - seen:
                seen.add(variable)
                if size := self.size_of(variable):
                    self._retention.watch(user)
                    found = self._of_dim[variable]
                    lines = {**origins_in([found.history]), size: found.origin}
                    pending += (new := [node for node in lines if node not in origins])
                    origins.update({node: lines[node] for node in new})
        return origins


DEFINITIONS = _Definitions()
