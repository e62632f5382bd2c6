"""Calls in which a dynamic dim of an imported model is 1, and must broadcast.

A graph takes two dims that meet for equal, which makes its kernels fast. A call that breaks this gets a
*variant*: the model is imported again for it, and put in the place of the old one under the user's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from graphc.errors import FormatError, ShapeError, UsageError
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node
from graphc.ir.sources import LEAF, SHAPED_BY
from graphc.passes.renaming import Renamer
from graphc.program.definition import Definition
from graphc.program.overrides import Overrides
from graphc.runtime.binding import Binder
from graphc.runtime.runner import Runner
from graphc.symbolic import Dim, Size, substitute
from graphc.tensors import Tensor
from graphc.tensors.broadcasting import dims_stretching
from graphc.tensors.operands import fit, wrap
from graphc.weak import WeakKeys

Ones = frozenset[tuple[str, int]]  # the inputs' dynamic axes that are 1, by name and number

_MOST_KEPT = 32


class Import(NamedTuple):
    inputs: Mapping[str, Tensor]
    again: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]  # the outputs, from other inputs


_imports: WeakKeys[Node, tuple[Import, str]] = WeakKeys()


def note_import(outputs: Mapping[str, Tensor], source: Import) -> None:
    """Each output must be a node of its own: two that are equal here may differ in a variant."""
    for name, x in outputs.items():
        _imports[x.node] = source, name


def _with_ones(x: Tensor, ones: Ones) -> Tensor:
    if not x.name:
        return x
    shape = tuple(1 if (x.name, axis) in ones else size for axis, size in enumerate(x.shape))
    return wrap(LEAF(storage=x.storage, shape=shape, dtype=x.dtype), x.history)


def _replacements(outputs: Iterable[Node], ones: Ones) -> dict[Node, Node]:
    """For imported outputs, and then for the inputs under them."""
    built: dict[int, Mapping[str, Tensor]] = {}
    found, leaves = dict[Node, Node](), dict[Node, Node]()
    for node in outputs:
        source, name = _imports[node]
        if id(source) not in built:
            built[id(source)] = source.again({key: _with_ones(x, ones) for key, x in source.inputs.items()})
            under = walk(x.node for x in source.inputs.values())
            leaves |= {leaf: leaf for leaf in under if leaf.op is LEAF and leaf["storage"].name}
            leaves |= {x.node: _with_ones(x, ones).node for x in source.inputs.values() if x.name}
        found[node] = built[id(source)][name].node
    return found | leaves


def _spliced(roots: Sequence[Node], outputs: int, ones: Ones) -> list[Node]:
    """The first `outputs` of the roots may change their shapes. The user's dims follow the model's."""
    reached = postorder(roots, lambda node: () if node in _imports else node.inputs)
    own = [node for node in reached if node not in _imports]
    # A gradient is tied to its loss in this way, and holds the old model's steps without their requirements.
    if any(node in _imports for node in walk(node.inputs[1] for node in own if node.op is SHAPED_BY)):
        raise ShapeError("a gradient cannot follow")
    new = _replacements((node for node in reached if node in _imports), ones)
    read = {source for node in own for source in node.inputs}.union(roots[outputs:])
    names: dict[Dim, Size] = {}
    for node in sorted(new, key=lambda node: node not in read):
        for old, size in zip(node.shape, new[node].shape):
            if isinstance(old, Dim) and old.atom and old.atom.is_variable:
                names.setdefault(old, size)
    fitted = {
        node: fit(
            wrap(new[node]),
            tuple(substitute(size, names) for size in node.shape),
            f"the graph takes a value of shape {new[node].shape} for one of shape {node.shape}",
        ).node
        for node in read & new.keys()
    }
    renamer = Renamer(names, fitted)
    return [new[x] if at < outputs and x in new else renamer.renamed(x) for at, x in enumerate(roots)]


class Variant:
    def __init__(self, written: Definition) -> None:
        self.written, self._trace = written, written.traced()
        self._binder = Binder(self._trace)
        self.compiled: Overrides | None = None

    def takes(self, shapes: Mapping[str, tuple[int, ...]], dims: Mapping[str, int]) -> bool:
        """Whether a call meets the requirements that are known before a run."""
        leaves = [leaf for leaf in self._trace.leaves if leaf["storage"].name in shapes]
        is_twice = len({leaf["storage"] for leaf in leaves}) < len(
            leaves
        )  # the user's graph holds the old model
        if is_twice or not dims.keys() <= self._trace.dims:
            return False
        with suppress(ShapeError, UsageError):
            self._binder.bind(leaves, [shapes[leaf["storage"].name] for leaf in leaves], dims)
            return True
        return False


class Variants:
    def __init__(self, written: Definition) -> None:
        self._written = written
        self._made: dict[tuple[Ones, bool], Variant | None] = {}
        self._in_use: list[Variant] = []

    @property
    def in_use(self) -> list[Definition]:
        """Those that have served a call, which a saved program keeps."""
        return [x.compiled.definition if x.compiled else x.written for x in self._in_use]

    @in_use.setter
    def in_use(self, definitions: Iterable[Definition]) -> None:
        self._in_use = list(map(Variant, definitions))

    def _new(self, ones: Ones, stretching: bool) -> Variant | None:
        change = partial(_spliced, outputs=len(self._written.outputs), ones=ones)
        with suppress(ShapeError, FormatError), dims_stretching() if stretching else nullcontext():
            return Variant(self._written.rewritten(change))
        return None

    def _all(self, ones: Ones) -> Iterator[Variant]:
        """First with the axes of 1 as numbers. Then every dim may stretch, which covers sizes from data."""
        yield from (tried := self._in_use)
        if not any(node in _imports for node in walk(self._written.roots)):
            return
        for key in [(ones, False)] * bool(ones) + [(ones, True)]:
            if key not in self._made:
                if len(self._made) >= _MOST_KEPT:
                    self._made.clear()
                self._made[key] = self._new(*key)
            if (variant := self._made.get(key)) and variant not in tried:
                yield variant

    def candidates(self, refusing: Runner, values: Mapping[str, Any]) -> Iterator[Variant]:
        """For a call that raised a `ShapeError` in this runner."""
        shapes, dims = refusing.shapes_and_dims(values)
        ones = set()
        for name, shape in shapes.items():
            declared = refusing.trace.leaves[refusing.inputs[name]].shape
            if len(shape) != len(declared) or any(
                isinstance(a, int) and a != b for a, b in zip(declared, shape)
            ):
                return iter(())
            ones |= {(name, axis) for axis, size in enumerate(shape) if size == 1 != declared[axis]}
        return (variant for variant in self._all(frozenset(ones)) if variant.takes(shapes, dims))

    def note_use(self, variant: Variant) -> None:
        if variant not in self._in_use:
            self._in_use = [*self._in_use[1 - _MOST_KEPT :], variant]
