"""Finding by bisection which optimization breaks a result, and at which of the user's lines.

Each search keeps one end that is sound and one that is broken. So it ends at a step from sound to broken
even where there are several, as when one optimization hides another's fault.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from graphc.autodiff.control import as_scan
from graphc.control.rewriting import opened
from graphc.ir.control import (
    BRANCH,
    DEFINITIONS,
    HOST_CALL,
    RESULT_OF,
    SIZE,
    is_step,
    loop_parts,
    result_of,
    walk_with_sizes,
)
from graphc.ir.node import Node, Origin
from graphc.ir.origins import Origins
from graphc.ir.sources import MARKERS
from graphc.ir.views import BROADCAST
from graphc.program.definition import define
from graphc.program.experiment import Experiment
from graphc.program.options import Optimizations
from graphc.program.rehearsal import results_of
from graphc.program.rules import apply_rules
from graphc.tensors.core import Tensor
from graphc.tensors.creation import iota
from graphc.tensors.operands import wrap

Breaks = Callable[[Sequence[str]], bool]
_ROUNDS_SEARCHED = 256  # of a while loop, whose carries are kept for each


@dataclass(frozen=True)
class Blame:
    culprit: str
    origin: Origin
    accomplices: tuple[str, ...]  # without these the culprit does no harm
    disable: tuple[str, ...]  # the culprit, and any others that break the result when it is off


def _first_broken(count: int, breaks: Callable[[int], bool]) -> int:
    """The index of the item that breaks it. `breaks(n)` tries the first n; 0 is sound and `count` broken."""
    return bisect_left(range(1, count), True, key=breaks)


def _first_harmful(names: Sequence[str], breaks: Breaks, beside: Sequence[str] = ()) -> int:
    return _first_broken(len(names), lambda count: breaks([*beside, *names[:count]]))


def _cure(names: Sequence[str], breaks: Breaks) -> dict[str, list[str]]:
    """Names that must all be off for a clean result, each with those that were on when it broke it."""
    cure: dict[str, list[str]] = {}
    on = list(names)
    while breaks(on):
        at = _first_harmful(on, breaks)
        cure[on[at]] = on[:at]
        del on[at]
    for name in list(cure)[:-1]:
        if not breaks([*on, name]):
            on.append(name)
            del cure[name]
    return cure


def _accomplices(culprit: str, earlier: Sequence[str], breaks: Breaks) -> list[str]:
    found = [culprit]
    while not breaks(found):
        at = _first_harmful(earlier, breaks, found)
        found.insert(0, earlier[at])
        earlier = earlier[:at]
    return found[:-1]


def _harmful_firing(experiment: Experiment, choice: Optimizations, rule: str) -> Origin:
    _, log = apply_rules(experiment.definition, choice.active_rules)
    origins = [firing.origin for firing in log if firing.rule == rule]
    return origins[_first_broken(len(origins), lambda count: experiment.breaks(choice, {rule: count}))]


def _computed(node: Node) -> Node:
    """What stands under markers and broadcasts, which would cost memory to fetch and show nothing more."""
    while node.op in (BROADCAST, *MARKERS):
        node = node.inputs[0]
    return node


class _Search:
    """For the op that a choice of optimizations harms, by experiments on parts of the graph."""

    def __init__(self, experiment: Experiment, choice: Optimizations) -> None:
        self._choice, self.origins = choice, Origins(experiment.definition.origins)
        # A part of the graph may lack the inputs whose shapes gave its dims.
        dims = experiment.unoptimized.runner.sizes(experiment.unoptimized.own(experiment.values)).values
        self._whole = replace(experiment, values={**dims, **experiment.values})

    def on(self, nodes: Iterable[Node]) -> Experiment:
        history = self.origins.as_history()
        return replace(self._whole, definition=define([wrap(node, history) for node in nodes], None))

    def _breaks(self, nodes: Iterable[Node]) -> bool:
        return self.on(node for node in dict.fromkeys(map(_computed, nodes)) if node.inputs).breaks(
            self._choice
        )

    def harmed(self, roots: Sequence[Node], sound: Collection[Node] = ()) -> Node | None:
        """Cut the graph short, and compare the values that cross the cut. None if the `roots` are right."""
        if not self._breaks(roots):
            return None
        # A loop or a branch has no value, and each of its results reads its inputs.
        nodes = [x for x in walk_with_sizes(roots, DEFINITIONS.size_of, sound.__contains__) if x not in sound]
        order = [x for x in nodes if not is_step(x)]
        kept = [*roots, *(x.inputs[0] for x in nodes if x.op is SIZE)]

        def breaks(count: int) -> bool:
            inside = set(order[:count])
            readers = (node.inputs[0] if node.op is RESULT_OF else node for node in order[count:])
            read = [*kept, *(source for node in readers for source in node.inputs)]
            return self._breaks(node for node in read if node in inside)

        node = order[_first_broken(len(order), breaks)] if order else None
        if node is None or node.op is not RESULT_OF or node.inputs[0].op is HOST_CALL:
            return node
        token = node.inputs[0]
        if token.op is BRANCH:
            region = token["regions"][0 if self.on(token.inputs[:1]).expected[0] else 1]
            values = list(token.inputs[1:])
        else:
            region, values = token["regions"][0], self._first_harmed_round(token)
        inner = self.harmed(self.origins.following(opened, region, values), set(values)) if values else None
        return inner or node

    def _first_harmed_round(self, loop: Node) -> list[Node]:
        """What the body takes in that round. Nothing if there is none."""
        if loop["length"] is None:
            bounded = loop.op(*loop.inputs, **loop.attributes | {"most": _ROUNDS_SEARCHED})
            loop = self.origins.following(as_scan, bounded)
        constants, _, sequences = loop_parts(loop, loop.inputs)
        length, count = len(self.on([iota(loop["length"]).node]).expected[0]), loop["carries"]

        def in_order(nodes: Iterable[Node]) -> list[Tensor]:
            return [wrap(node)[:: -1 if loop["reverse"] else 1] for node in nodes]

        before = in_order(result_of(loop, "history", at) for at in range(count))
        outputs = loop["regions"][0].graph.outputs
        stacks = in_order(result_of(loop, "stack", at) for at in range(len(outputs) - count))

        def breaks(rounds: int) -> bool:
            finals = (result_of(loop, "final", at) for at in range(count))
            after = finals if rounds == length else (x[rounds].node for x in before)
            return self._breaks([*after, *(x[:rounds].node for x in stacks)])

        if not length or not breaks(length):
            return []
        at = _first_broken(length, breaks)
        return [*constants, *(x[at].node for x in before + in_order(sequences))]


def _harmed_op(experiment: Experiment, choice: Optimizations, culprit: str) -> Origin:
    search = _Search(experiment, choice)
    node = search.harmed(experiment.definition.roots)
    if node is None:  # the values are right, and go wrong in being written
        differences = experiment.differences(experiment.rehearsal(choice))
        results = list(results_of(experiment.trace).values())
        harmed = next((node for node, found in zip(results, differences) if not found.ok), results[0])
        return experiment.trace.origins.of(harmed)
    # A rule's small error may show only in a later op.
    runner, origin = search.on([node]).rehearsal(choice).runner, search.origins.of(node)
    log = runner.compilation.firings(runner.trace)
    fired = [firing.origin for firing in log if firing.rule == culprit]
    return fired[-1] if fired and origin not in fired else origin


def blame(experiment: Experiment, choice: Optimizations) -> Blame | None:
    """None if the results differ even with nothing on, as they do on a device that does not repeat itself."""
    tried = cache(experiment.breaks)

    def breaks(names: Sequence[str]) -> bool:
        return tried(choice.only(names))

    cure = {} if breaks([]) else _cure(choice.names, breaks)
    if not cure:
        return None
    culprit, earlier = next(iter(cure.items()))
    accomplices = _accomplices(culprit, earlier, breaks)
    smallest = choice.only([*accomplices, culprit])
    is_users = any(rule.name == culprit for rule in choice.rules)
    origin = (_harmful_firing if is_users else _harmed_op)(experiment, smallest, culprit)
    return Blame(culprit, origin, tuple(accomplices), tuple(cure))
