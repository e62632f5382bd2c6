"""`compile`'s options: which optimizations a program gets, and its threads."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from graphc.errors import UsageError
from graphc.passes.fast_math import NAMES as FAST
from graphc.passes.pipeline import RULES
from graphc.program.rules import UserRule, checked_rules, suggestions
from graphc.runtime.compilation import OPTIMIZATIONS, Switches
from graphc.schedule.target import FUSIONS
from graphc.tensors.operands import as_int


@dataclass(frozen=True)
class Optimizations:
    rules: tuple[UserRule, ...]  # the user's, whether they are on or not
    names: tuple[str, ...]  # of all that are on, in the order in which they are applied

    @property
    def switches(self) -> Switches:
        return Switches(OPTIMIZATIONS - set(self.names), frozenset(FAST).intersection(self.names))

    @property
    def math(self) -> str:
        return "default" if set(FAST).isdisjoint(self.names) else "fast"

    @property
    def off(self) -> frozenset[str]:
        return (OPTIMIZATIONS | {*FAST} | {rule.name for rule in self.rules}) - set(self.names)

    @property
    def active_rules(self) -> list[UserRule]:
        return [rule for rule in self.rules if rule.name in self.names]

    def only(self, names: Iterable[str]) -> Optimizations:
        return Optimizations(self.rules, tuple(filter(set(names).__contains__, self.names)))


def chosen(optimize: bool, disable: Iterable[str], rules: Iterable[UserRule], math: str) -> Optimizations:
    """What `compile`'s options ask for."""
    if math not in ("default", "fast"):
        raise UsageError(f"math is 'default' or 'fast', not {math!r}")
    checked = checked_rules(rules)
    known = [*(rule.name for rule in checked), *(rule.name for rule in RULES), *FUSIONS, *FAST]
    known += sorted(OPTIMIZATIONS - set(known))
    given = [disable] if isinstance(disable, str) else disable or ()
    off = {str(getattr(name, "name", name)) for name in given}
    for name in sorted(off - set(known)):
        raise UsageError(f"disable: there is no rule or fusion {name!r}; try {suggestions(name, known)}")
    off |= set() if math == "fast" else set(FAST)
    return Optimizations(checked, tuple(name for name in known if optimize and name not in off))


def stored_names(switches: Switches) -> frozenset[str]:
    """Files and pickles have one list, in which `no_` and a name allows that part of fast math."""
    return switches.disabled | {f"no_{name}" for name in switches.fast_math}


def options_for(disabled: Collection[str]) -> dict[str, Any]:
    """`compile`'s, from `stored_names`. A rule that a later release has dropped is as good as disabled."""
    unused = {name for name in FAST if f"no_{name}" not in disabled}
    is_fast = len(unused) < len(FAST)
    return {
        "disable": OPTIMIZATIONS.intersection(disabled) | (unused if is_fast else set()),
        "math": "fast" if is_fast else "default",
    }


def check_threads(threads: int | None) -> None:
    if threads is not None and as_int(threads, "compile", "threads") < 1:
        raise UsageError(f"compile: threads must be at least 1, not {threads}")
