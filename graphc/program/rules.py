"""Users' own rewrites.

They are applied to the user's graph, before tracing. So a rule may bring in new leaves and requirements, and
the compile cache stays keyed by structure alone.
"""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from graphc.control.rewriting import deep_transform
from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir.forms import Signature
from graphc.ir.node import OPS, Node, Op, on_behalf_of
from graphc.ir.sources import SHAPED_BY
from graphc.passes.engine import Firing
from graphc.program.definition import Definition
from graphc.runtime.compilation import OPTIMIZATIONS
from graphc.tensors.core import Tensor
from graphc.tensors.operands import before_broadcast, wrap

Rewrite = Callable[..., "Tensor | None"]
_Parameter = inspect.Parameter


def suggestions(name: str, known: Collection[str]) -> str:
    """The names that may have been meant, or else all of them."""
    return ", ".join(difflib.get_close_matches(name, known, n=3) or sorted(known))


def rule_ops() -> dict[str, tuple[Op, Signature]]:
    """The ops that a rule can be for, under their functions' names."""
    return {op.signature.name or name: (op, op.signature) for name, op in OPS.items() if op.signature}


def _arguments(node: Node, signature: Signature) -> dict[str, Any] | None:
    options = {"axis" if name == "axes" else name: value for name, value in node.attributes.items()}
    given = (
        signature.arguments(node)
        if signature.arguments
        else dict(zip(signature.inputs, node.inputs)) | options
    )
    return given and {name: wrap(x) if isinstance(x, Node) else x for name, x in given.items()}


class UserRule:
    """What `@gc.rule` makes of a function. Calling it calls the function."""

    def __init__(self, function: Rewrite, op: str, name: str) -> None:
        self.name, self.op, self.__doc__ = name, op, function.__doc__
        self._function, (self._op, self._signature) = function, rule_ops()[op]
        self._parameters = list(inspect.signature(function).parameters.values())
        signature = self._signature
        positional, named = self._spread(
            dict.fromkeys(signature.inputs + signature.optional + signature.options)
        )
        try:
            inspect.signature(function).bind(*positional, **named)
        except TypeError as error:
            further = ", ".join(signature.optional + signature.options)
            raise UsageError(
                f"rule '{name}': {error}; a rule for {op} takes ({', '.join(signature.inputs)})"
                + f", and if it wants them, {further}" * bool(further)
            ) from None

    def __call__(self, *arguments: Any, **named: Any) -> Tensor | None:
        return self._function(*arguments, **named)

    def __repr__(self) -> str:
        return f"<rule {self.name} for {self.op}>"

    def _spread(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The inputs by position, and of the other arguments those that the function has room for."""
        signature, kinds = self._signature, {parameter.kind for parameter in self._parameters}
        asked = [parameter.name for parameter in self._parameters]
        named = [name for name in signature.optional + signature.options if name in asked]
        unnamed = [name for name in signature.optional if name not in named]
        places = sum(
            parameter.kind <= _Parameter.POSITIONAL_OR_KEYWORD and parameter.name not in named
            for parameter in self._parameters
        )
        if _Parameter.VAR_POSITIONAL in kinds:
            places = len(signature.inputs) + len(unnamed)
        positional = [*signature.inputs, *unnamed[: max(places - len(signature.inputs), 0)]]
        if _Parameter.VAR_KEYWORD in kinds:
            named = [name for name in signature.optional + signature.options if name not in positional]
        return [arguments[name] for name in positional], {name: arguments[name] for name in named}

    def replacement(self, node: Node) -> Node | None:
        if node.op is not self._op or (arguments := _arguments(node, self._signature)) is None:
            return None
        positional, named = self._spread(arguments)
        try:
            with on_behalf_of(node):
                result: object = self._function(*positional, **named)
        except Exception as error:
            error.add_note(f"in the rule '{self.name}', on {self.op}{node.place}")
            raise
        if result is None:
            return None
        start = f"rule '{self.name}' replaces {self.op}"
        if not isinstance(result, Tensor):
            raise UsageError(f"{start} with a {type(result).__name__}, not a tensor or None{node.place}")
        if result.shape != node.shape:
            raise ShapeError(f"{start} of shape {node.shape} with shape {result.shape}{node.place}")
        if result.dtype != node.dtype:
            raise DTypeError(f"{start} of dtype {node.dtype} with dtype {result.dtype}{node.place}")
        return None if result.node is node else result.node


def rule(op: str, *, name: str | None = None) -> Callable[[Rewrite], UserRule]:
    """Make a rewrite for `compile(rules=[...])`, named after the function.

    `op` names an elementwise function, a reduction, `matmul`, `softmax`, a norm or `attention`. The function
    gets the op's inputs, and options such as `axis` if it has parameters for them. It returns a tensor of the
    op's shape and dtype, or None to leave the op alone. It never fires on its own output.
    """
    if not isinstance(op, str):
        raise UsageError('rule: name the op that it is for, as in @gc.rule(op="exp")')
    if op not in rule_ops():
        raise UsageError(f"rule: there can be no rule for {op!r}; try {suggestions(op, rule_ops())}")
    return lambda function: UserRule(function, op, name or getattr(function, "__name__", f"rule_for_{op}"))


def checked_rules(rules: Iterable[UserRule] | UserRule | None) -> tuple[UserRule, ...]:
    by_name: dict[str, UserRule] = {}
    if isinstance(rules, str) or not isinstance(rules, Iterable):
        rules = [] if rules is None else [rules]
    for given in rules:
        if not isinstance(given, UserRule):
            raise UsageError(f"rules: {given!r} is not a rule; make it one with @gc.rule(op=...)")
        if given.name in OPTIMIZATIONS or by_name.setdefault(given.name, given) is not given:
            raise UsageError(f"rules: another rule or fusion is called '{given.name}'; pass name= to gc.rule")
    return tuple(by_name.values())


def apply_rules(
    definition: Definition, rules: Sequence[UserRule], limits: Mapping[str, int] | None = None
) -> tuple[Definition, list[Firing]]:
    """The definition rewritten from its leaves up, and what fired. The first rule that answers has the op.

    A rule that is named in `limits` fires only that often.
    """
    log: list[Firing] = []
    left = dict(limits or {})

    def rewritten(roots: Sequence[Node], rules: Sequence[UserRule], final: Collection[Node]) -> list[Node]:
        return deep_transform(roots, lambda node: replaced(node, rules), final)

    def replaced(node: Node, rules: Sequence[UserRule]) -> Node:
        for candidate in rules:
            if left.get(candidate.name) != 0 and (result := candidate.replacement(node)) is not None:
                left[candidate.name] = left.get(candidate.name, 0) - 1
                log.append(Firing(candidate.name, node.origin))
                # Each level has one rule fewer, so rules that undo each other come to an end.
                others = [other for other in rules if other is not candidate]
                given = {*node.inputs, *map(before_broadcast, node.inputs)}
                (result,) = rewritten([result], others, given)
                # The program keeps the inputs, checks of sizes and effects that the replacement drops.
                with on_behalf_of(node):
                    return SHAPED_BY(result, node)
        return node

    return (definition.rewritten(lambda roots: rewritten(roots, rules, ())) if rules else definition), log
