"""The rewrite engine: greedy, from the leaves up, under a budget, with a log of what fired."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from graphc.ir.dtypes import is_complex
from graphc.ir.node import Node, Op, Origin, on_behalf_of

# Rules that undo each other stop here, with a graph that is still correct.
_FIRINGS_FOR_EACH_NODE = 16


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[Op | type[Op], ...]
    rewrite: Callable[[Node], Node | None]

    def applies_to(self, op: Op) -> bool:
        return any(isinstance(op, kind) if isinstance(kind, type) else op is kind for kind in self.ops)


@dataclass(frozen=True)
class Firing:
    rule: str
    origin: Origin


def rule(*ops: Op | type[Op]) -> Callable[[Callable[[Node], Node | None]], Rule]:
    """Make a rule for these ops, or kinds of op, from a function that gives a replacement or None."""
    return lambda rewrite: Rule(rewrite.__name__, ops, rewrite)


def rules_in(namespace: Iterable[object]) -> list[Rule]:
    return [item for item in namespace if isinstance(item, Rule)]


class _Rewriter:
    def __init__(self, rules: Sequence[Rule], log: list[Firing]) -> None:
        self._rules, self._log = rules, log
        self._rules_by_op: dict[Op, list[Rule]] = {}

    def replacement(self, node: Node) -> Node | None:
        if node.op not in self._rules_by_op:
            self._rules_by_op[node.op] = [rule for rule in self._rules if rule.applies_to(node.op)]
        if not self._rules_by_op[node.op] or is_complex(node.dtype):  # rules are for its parts
            return None
        with on_behalf_of(node):
            for candidate in self._rules_by_op[node.op]:
                result = candidate.rewrite(node)
                if result is not None and result is not node:
                    if (result.shape, result.dtype) != (node.shape, node.dtype):
                        raise AssertionError(f"rule {candidate.name} turned {node} into {result}{node.place}")
                    self._log.append(Firing(candidate.name, node.origin))
                    return result
        return None


def rewrite(roots: Sequence[Node], rules: Sequence[Rule], log: list[Firing]) -> list[Node]:
    """Apply `rules` until none fires. A rule sees nodes whose inputs are already final."""
    rewriter = _Rewriter(rules, log)
    final: dict[Node, Node] = {}
    # A node waits for its inputs, and then perhaps for what a rule replaced it with.
    pending: list[tuple[Node, Node | None, int]] = [(root, None, 0) for root in reversed(roots)]
    while pending:
        node, replacement, firings = pending.pop()
        if replacement is not None:
            final[node] = final[replacement]
        elif node not in final:
            if None in (inputs := tuple(map(final.get, node.inputs))):
                pending.append((node, None, firings))
                pending += [
                    (source, None, firings) for source in reversed(node.inputs) if source not in final
                ]
                continue
            rebuilt = node.with_inputs(cast("tuple[Node, ...]", inputs))
            in_budget = rebuilt not in final and firings < _FIRINGS_FOR_EACH_NODE
            replacement = rewriter.replacement(rebuilt) if in_budget else None
            if replacement is None:
                final[node] = final.setdefault(rebuilt, rebuilt)
            else:
                pending += [(node, replacement, firings), (replacement, None, firings + 1)]
    return [final[root] for root in roots]
