"""Running tensors without an explicit `compile`: `numpy`, `realize` and `retrieve`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

from graphc.backends import open_device
from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.ir.elementwise import POW
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, LEAF, scalar_of, value_of
from graphc.locks import fork_waits_for
from graphc.passes.algebra import SMALL_POWERS
from graphc.passes.trace import trace
from graphc.program.structure import flatten
from graphc.runtime.compilation import OPTIMIZATIONS
from graphc.runtime.runner import Runner
from graphc.tensors.core import Tensor
from graphc.tensors.operands import leaf_of
from graphc.tensors.storage import Contents

_STRUCTURES_REMEMBERED = 256
_lock = fork_waits_for()
# For each structure, its constants as first seen, with None for those that have changed since.
_constants: OrderedDict[int, list[int | None]] = OrderedDict()
# Each lasts as long as its first output, so that running one tensor again skips the walk over its graph.
# A `Program` would hold that output, and so last for ever.
_runners: WeakKeyDictionary[Node, tuple[Hashable, Runner]] = WeakKeyDictionary()


def _structure(order: Sequence[Node], roots: Sequence[Node]) -> int:
    """A hash of the graph without its data and its constants' values. A collision costs only speed."""
    numbers = {node: at for at, node in enumerate(node for node in order if node.op is not CONSTANT)}
    steps = (
        (
            node.op,
            node.shape,
            node.dtype,
            *map(numbers.get, node.inputs),
            # These are multiplied out, which rounds otherwise than a power read at run time.
            node.op is POW and value_of(node.inputs[1]) in SMALL_POWERS and value_of(node.inputs[1]),
            *(() if node.op is LEAF else node.attributes.values()),
        )
        for node in numbers
    )
    return hash((*steps, *map(numbers.get, roots)))


def _with_changing_constants_as_leaves(roots: Sequence[Node]) -> list[Node]:
    """A loop that builds one graph around a changing number then compiles twice, and not every round."""
    order = walk(roots)
    uses = [source for node in order for source in node.inputs if source.op is CONSTANT]
    uses += [root for root in roots if root.op is CONSTANT]
    key = _structure(order, roots)
    with _lock:
        seen = _constants.pop(key, None) or [use["bits"] for use in uses]
        seen = _constants[key] = [bits if bits == use["bits"] else None for bits, use in zip(seen, uses)]
        if len(_constants) > _STRUCTURES_REMEMBERED:
            _constants.popitem(last=False)
    if None not in seen:
        return list(roots)
    steady = iter(seen)
    rebuilt: dict[Node, Node] = {}

    def current(node: Node) -> Node:
        if node.op is not CONSTANT:
            return rebuilt[node]
        return (
            leaf_of(Contents(scalar_of(node).copy())).broadcast_to(node.shape).node
            if next(steady, 0) is None
            else node
        )

    for node in order:
        rebuilt[node] = node.with_inputs(tuple(map(current, node.inputs)))
    return [current(root) for root in roots]


def _runner(roots: Sequence[Node], device: str | None, optimize: bool) -> Runner:
    key = (open_device(device), optimize, *map(ref, roots))
    kept_key, runner = _runners.get(roots[0], (None, None))
    if runner is None or kept_key != key:
        traced = trace(_with_changing_constants_as_leaves(roots), {})
        runner = Runner(traced, open_device(device), frozenset() if optimize else OPTIMIZATIONS, None)
        runner.compilation.claim()  # so that no later program counts this compile as its own
        if roots[0].op is not LEAF:  # a runner holds its leaves, so that entry would never go
            _runners[roots[0]] = key, runner
    return runner


def _dims_of(runner: Runner, dims: Mapping[str, int] | None) -> dict[str, int]:
    """One dict of dims may serve several tensors, not all of which use every dim."""
    if not isinstance(dims, Mapping | None):
        raise UsageError(f"dims is a dict from names to sizes, not {dims!r}")
    return {str(name): size for name, size in (dims or {}).items() if str(name) in runner.trace.dims}


def _has_value(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.storage.contents is not None


def retrieve(
    *outputs: Any, device: str | None = None, optimize: bool = True, dims: Mapping[str, int] | None = None
) -> tuple[Array, ...]:
    """The values of several tensors, from one run and one sync."""
    named, assemble = flatten(outputs)
    if all(_has_value(tensor) for _, tensor in named) and not (device and named):
        results = [tensor.storage.snapshot() for _, tensor in named]
    else:
        runner = _runner([tensor.node for _, tensor in named], device, optimize)
        results = runner.run(_dims_of(runner, dims), fetch=True)
    return assemble(iter(results))  # type: ignore[no-any-return]


def realize(tensor: Tensor, device: str | None, optimize: bool, dims: Mapping[str, int] | None) -> Tensor:
    if tensor.is_leaf and not device and (value := tensor.storage.snapshot()) is not None:
        return leaf_of(Contents(value))
    runner = _runner([tensor.node], device, optimize)
    (buffer,) = runner.run(_dims_of(runner, dims), fetch=False)
    return leaf_of(Contents(buffer, runner.device.memory))
