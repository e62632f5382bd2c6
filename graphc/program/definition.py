"""What a program computes, as its user wrote it: the outputs in their structure, and the updates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from graphc.errors import DTypeError, UsageError
from graphc.ir.node import Node
from graphc.ir.origins import Origins
from graphc.passes.trace import Trace, trace
from graphc.program.structure import Assembler, flatten
from graphc.tensors.core import Tensor
from graphc.tensors.creation import full
from graphc.tensors.operands import Operand, as_tensor, fit, is_scalar, origins_of, wrap


@dataclass(frozen=True)
class Definition:
    names: tuple[str, ...]  # of the outputs, for messages
    assemble: Assembler  # puts one item for each output into the outputs' structure
    outputs: tuple[Node, ...]
    updates: Mapping[Node, Node]  # from leaves to their new values
    origins: Origins

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.updates.values())

    def with_roots(self, roots: Sequence[Node]) -> Definition:
        count = len(self.outputs)
        return replace(self, outputs=tuple(roots[:count]), updates=dict(zip(self.updates, roots[count:])))

    def rewritten(self, change: Callable[[Sequence[Node]], Sequence[Node]]) -> Definition:
        """With the roots that `change` makes of these."""
        origins = Origins(self.origins)
        return replace(self.with_roots(origins.following(change, self.roots)), origins=origins)

    def tensors(self) -> tuple[Any, dict[Tensor, Operand]]:
        """The outputs and updates, as `compile` takes them."""
        history = self.origins.as_history()
        updates: dict[Tensor, Operand] = {
            wrap(leaf, history): wrap(new, history) for leaf, new in self.updates.items()
        }
        return self.assemble(wrap(node, history) for node in self.outputs), updates

    def traced(self) -> Trace:
        return trace(self.outputs, self.updates, self.origins)


def _new_value(leaf: Tensor, value: Operand) -> Tensor:
    if not isinstance(leaf, Tensor) or not leaf.is_leaf:
        raise UsageError(f"updates: only a leaf can be overwritten, and {leaf!r} is not one")
    new = full(leaf.shape, value, leaf.dtype) if is_scalar(value) else as_tensor(value, "updates")
    if new.dtype != leaf.dtype:
        raise DTypeError(
            f"updates: a {leaf.dtype} leaf cannot take a {new.dtype} value; convert it with astype"
        )
    return fit(
        new, leaf.shape, f"updates: a leaf of shape {leaf.shape} cannot take a value of shape {new.shape}"
    )


def define(outputs: object, updates: Mapping[Tensor, Operand] | None) -> Definition:
    named, assemble = flatten(outputs)
    if not isinstance(updates, Mapping | None):
        raise UsageError(
            f"compile: updates is a dict from leaves to new values, not a {type(updates).__name__}"
        )
    written = [(_new_value(leaf, value), leaf) for leaf, value in (updates or {}).items()]
    return Definition(
        tuple(name for name, _ in named),
        assemble,
        tuple(tensor.node for _, tensor in named),
        {leaf.node: value.node for value, leaf in written},
        origins_of([*(tensor for _, tensor in named), *chain.from_iterable(written)]),
    )
