"""Finding by bisection which optimization breaks a result, and at which of the user's lines.

Each search keeps one end that is sound and one that is broken. So it ends at a step from sound to broken
even where there are several, as when one optimization hides another's fault.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from graphc.ir.graph import walk
from graphc.ir.node import Node, Origin
from graphc.ir.sources import EFFECT, REQUIRE, SHAPED_BY
from graphc.ir.views import BROADCAST
from graphc.program.definition import define
from graphc.program.experiment import Experiment
from graphc.program.options import Optimizations
from graphc.program.rehearsal import results_of
from graphc.program.rules import apply_rules
from graphc.tensors.operands import wrap

Breaks = Callable[[Sequence[str]], bool]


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
    while node.op in (BROADCAST, REQUIRE, SHAPED_BY, EFFECT):
        node = node.inputs[0]
    return node


def _harmed_op(experiment: Experiment, choice: Optimizations, culprit: str) -> Origin:
    """Cut the graph short, and compare the values that cross the cut."""
    roots, origins = experiment.definition.roots, experiment.definition.origins
    order, history = walk(roots), origins.as_history()
    # A part of the graph may lack the inputs whose shapes gave its dims.
    dims = experiment.unoptimized.runner.sizes(experiment.unoptimized.own(experiment.values)).values

    def part(count: int) -> Experiment:
        inside = set(order[:count])
        read = [*roots, *(source for node in order[count:] for source in node.inputs)]
        crossing = dict.fromkeys(_computed(node) for node in read if node in inside)
        outputs = [wrap(node, history) for node in crossing if node.inputs]
        return replace(experiment, definition=define(outputs, None), values={**dims, **experiment.values})

    if not part(len(order)).breaks(choice):  # the values are right, and go wrong in being written
        differences = experiment.differences(experiment.rehearsal(choice))
        results = list(results_of(experiment.trace).values())
        harmed = next((node for node, found in zip(results, differences) if not found.ok), results[0])
        return experiment.trace.origins.of(harmed)
    at = _first_broken(len(order), lambda count: part(count).breaks(choice))
    # A rule's small error may show only in a later op.
    runner, origin = part(at + 1).rehearsal(choice).runner, origins.of(order[at])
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
