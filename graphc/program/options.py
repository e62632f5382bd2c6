"""`compile`'s options: which optimizations a program gets, and its threads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphc.errors import UsageError
from graphc.passes.pipeline import RULES
from graphc.program.rules import UserRule, checked_rules, suggestions
from graphc.runtime.compilation import OPTIMIZATIONS
from graphc.schedule.target import FUSIONS
from graphc.tensors.operands import as_int


@dataclass(frozen=True)
class Optimizations:
    rules: tuple[UserRule, ...]  # the user's, whether they are on or not
    names: tuple[str, ...]  # of all that are on, in the order in which they are applied

    @property
    def disabled(self) -> frozenset[str]:
        """Of graphc's own."""
        return OPTIMIZATIONS - set(self.names)

    @property
    def off(self) -> frozenset[str]:
        return (OPTIMIZATIONS | {rule.name for rule in self.rules}) - set(self.names)

    @property
    def active_rules(self) -> list[UserRule]:
        return [rule for rule in self.rules if rule.name in self.names]

    def only(self, names: Iterable[str]) -> Optimizations:
        return Optimizations(self.rules, tuple(filter(set(names).__contains__, self.names)))


def chosen(optimize: bool, disable: Iterable[str], rules: Iterable[UserRule]) -> Optimizations:
    """What `compile`'s options ask for."""
    checked = checked_rules(rules)
    known = [*(rule.name for rule in checked), *(rule.name for rule in RULES), *FUSIONS]
    known += sorted(OPTIMIZATIONS - set(known))
    given = [disable] if isinstance(disable, str) else disable or ()
    off = {str(getattr(name, "name", name)) for name in given}
    for name in sorted(off - set(known)):
        raise UsageError(f"disable: there is no rule or fusion {name!r}; try {suggestions(name, known)}")
    return Optimizations(checked, tuple(name for name in known if optimize and name not in off))


def check_threads(threads: int | None) -> None:
    if threads is not None and as_int(threads, "compile", "threads") < 1:
        raise UsageError(f"compile: threads must be at least 1, not {threads}")
