"""Telling what a user's function built from what it only used, and closing the first into a region."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import count
from weakref import ref

from graphc.errors import ShapeError
from graphc.ir.control import DEFINITIONS, PLACEHOLDER, SIZE, Region, walk_with_sizes
from graphc.ir.dtypes import DType
from graphc.ir.graph import Graph, replace, walk
from graphc.ir.node import Node, Op, recording
from graphc.ir.sources import AFTER, EFFECT, LEAF, SHAPED_BY
from graphc.passes.faults import all_done
from graphc.passes.trace import implied_updates
from graphc.symbolic import Dim, Shape, variables
from graphc.tensors.core import Tensor
from graphc.tensors.operands import built
from graphc.weak import WeakKeys

_serials = count()
# For each loop or branch, the tensors from outside whose formulas its body wrote again, and so took in.
ABSORBED: WeakKeys[Node, set[ref[Node]]] = WeakKeys()


def placeholder(shape: Shape, dtype: DType) -> Tensor:
    return built(PLACEHOLDER(serial=next(_serials), shape=shape, dtype=dtype))


class Body(recording):
    """What is built while this is open belongs to the body. Its `results` are set before it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Node] = []
        self.sizes: list[
            Node
        ] = []  # those of an inlined region, which the table of definitions has older ones for

    def _is_outside(self, node: Node) -> bool:
        return node.op in (LEAF, PLACEHOLDER) or bool(node.inputs and node not in self.made)

    def _own_size(self, variable: Dim, outer: Collection[Dim]) -> Node | None:
        if own := next((size for size in self.sizes if size["dim"] == variable), None):
            return own
        size = None if variable in outer else DEFINITIONS.size_of(variable)
        if size is None or size.inputs[0] not in self.made:
            return None
        self.made.add(size)
        return size

    def nodes(self, outer: Collection[Dim] = ()) -> list[Node]:
        """With the nodes from outside that they read. The dims in `outer` are defined outside."""
        self.made.update(self.sizes)
        return walk_with_sizes(
            self.results, lambda variable: self._own_size(variable, outer), self._is_outside
        )

    def swap(self, replacements: dict[Node, Node]) -> None:
        """Change the body, while it is open."""
        nodes = self.nodes()
        sizes, outside = [x for x in nodes if x.op is SIZE], {x: x for x in nodes if self._is_outside(x)}
        roots = replace([*self.results, *sizes], outside | replacements)
        self.results, self.sizes = roots[: len(self.results)], roots[len(self.results) :]

    def random_keys(self) -> list[Node]:
        return [
            node for node in self.nodes() if node.op is LEAF and node["storage"].random and node in self.made
        ]

    def take_effects(self) -> dict[Node, Node]:
        """Remove the body's effects, while it is open. It gives each leaf's new value."""
        return implied_updates(self._take(EFFECT))

    def take_prints(self) -> Node | None:
        """Untie the body's prints, while it is open. It gives a bool scalar that waits for them all."""
        count = len(self.results)
        self.results = [*self.results, *(x.node for x in self.prints)]
        tied = [done for _, done in self._take(AFTER)]
        self.results, stated = self.results[:count], self.results[count:]
        return all_done(dict.fromkeys(stated + tied)) if stated or tied else None

    def _take(self, marker: Op) -> Collection[tuple[Node, ...]]:
        """The inputs of each. One that stayed would act again in the body's gradient."""
        inside = [node for node in self.nodes() if not self._is_outside(node)]
        if not any(node.op is marker for node in inside):
            return ()
        bare, effects = dict[Node, Node](), dict[tuple[Node, ...], None]()
        for node in inside:
            inputs = tuple(bare.get(source, source) for source in node.inputs)
            if node.op is marker:
                effects[inputs] = None
            bare[node] = inputs[0] if node.op is marker else node.with_inputs(inputs)
        self.results = [bare.get(node, node) for node in self.results]
        self.sizes = [bare[x] for x in inside if x.op is SIZE and (x in self.sizes or bare[x] is not x)]
        return effects

    def captures(self, own: Collection[Node] = ()) -> list[Node]:
        return [
            node for node in self.nodes(self._outer_dims(own)) if self._is_outside(node) and node not in own
        ]

    def _outer_dims(self, own: Collection[Node]) -> set[Dim]:
        """Those in the shapes of what crosses the body's edge."""
        crossing = [*self.results, *filter(self._is_outside, self.nodes())]
        found = set(variables(*(size for node in crossing for size in node.shape)))
        for size in filter(None, (self._own_size(variable, ()) for variable in found)):
            if size in self.sizes or not set(own).isdisjoint(walk([size])):
                raise ShapeError(
                    f"a loop's body gives a result whose size, {size['dim']}, depends on the round's data"
                    f"{size.place}; pad it to a size that does not"
                )
        return found

    def region(self, arguments: Sequence[Node], own: Collection[Node] = ()) -> Region:
        """`arguments` are all its captures and its `own` placeholders."""
        sizes = tuple(node for node in self.nodes(self._outer_dims(own)) if node.op is SIZE)
        return Region.over(arguments, Graph(tuple(self.results), sizes=sizes))


def note_absorbed(token: Node, bodies: Iterable[Body]) -> None:
    absorbed = {ref(node) for body in bodies for node in body.made - body.new if node.inputs}
    ABSORBED[token] = absorbed | (ABSORBED.get(token) or set())


def with_effects(results: Sequence[Node], written: dict[Node, Node]) -> list[Node]:
    """The results, in programs that also give these leaves their new values."""
    if not results or not written:
        return list(results)
    first, *others = results  # a marker on each would count as a write for each
    for leaf, value in written.items():
        first = EFFECT(first, leaf, value)
    return [first, *(SHAPED_BY(result, first) for result in others)]
