"""What tracing assumed about sizes. Each assumption becomes a requirement of the imported graph."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from graphc.pytorch.examples import example_of, formula_of
from graphc.pytorch.interpreter import origin_of

Sizes = Mapping[Any, int]  # by symbol

# These choose a layout or a kernel by size, which leaves out sizes at which the graph is right.
_LIBRARIES = ("torch", "transformers")
_LARGEST_TRIED = 4096


class _AsPython(sympy.StrPrinter):  # type: ignore[misc]
    def _print_Relational(self, fact: Any) -> str:
        return f"{self._print(fact.lhs)} {fact.rel_op} {self._print(fact.rhs)}"


class Guard(NamedTuple):
    fact: Any
    file: str
    line: int | str

    def holds(self, sizes: Sizes) -> bool:
        try:
            return bool(self.fact.xreplace({key: sympy.Integer(x) for key, x in sizes.items()}))
        except (ZeroDivisionError, AssertionError):  # PyTorch's formulas assert that sizes are not negative
            return False

    def shown(self, sizes: Mapping[Any, object]) -> str:
        """The fact, with `sizes` in the place of PyTorch's symbols."""
        names = {str(x): str(sizes.get(x, x)) for x in self.fact.free_symbols}
        return "".join(names.get(word, word) for word in re.split(r"(\w+)", _AsPython().doprint(self.fact)))

    @property
    def is_a_librarys(self) -> bool:
        return any(f"-packages/{name}/" in self.file.replace("\\", "/") for name in _LIBRARIES)


def guards_of(shape_env: Any) -> list[Guard]:
    found: dict[Any, Guard] = {}
    for guard in shape_env.guards:
        fact, frame = shape_env.replace(guard.expr), guard.sloc.framework_loc
        if fact is not sympy.true:
            file, line = getattr(frame, "filename", "?"), getattr(frame, "lineno", 0)
            is_ours = file.startswith(os.path.dirname(__file__))  # a mode that only passed the op on
            found.setdefault(fact, Guard(fact, *(("PyTorch", "an op's check") if is_ours else (file, line))))
    return list(found.values())


def unsqueezed(graph: Any) -> Iterator[Guard]:
    """`squeeze` assumes with no guard that a formula, such as a pool's result, is not 1.

    `tested` tries the dims themselves.
    """
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            shape = example_of(node.args[0]).shape
            axes = tree_leaves(node.args[1:]) if node.args[1:] and shape else range(len(shape))
            for size in (formula_of(shape[at]) for at in axes):
                if size.free_symbols and not size.is_Symbol and not free_unbacked_symbols(size):
                    yield Guard(sympy.Ne(size, 1), *origin_of(node))


def _corners(guard: Guard) -> Iterator[Sizes]:
    """Sizes that may be just outside it: 1, 0, and the bound itself."""
    symbols = sorted(guard.fact.free_symbols, key=str)
    yield from ({symbol: size} for size in (1, 0) for symbol in symbols)
    yield dict.fromkeys(symbols, 1)
    if guard.fact.is_Relational and guard.fact.lhs.is_Symbol and guard.fact.rhs.is_Integer:
        yield from [{guard.fact.lhs: int(guard.fact.rhs)}] * bool(0 <= guard.fact.rhs <= _LARGEST_TRIED)


def _around(corner: Sizes, example: Sizes) -> Iterator[Sizes]:
    """The example at that corner. Another size may have to move with it, as a mask's does with the tokens."""
    yield {**example, **corner}
    step = sum(size - example[symbol] for symbol, size in corner.items())
    for symbol in example.keys() - corner.keys():
        if example[symbol] + step >= 0:
            yield {**example, **corner, symbol: example[symbol] + step}


def tested(guards: Sequence[Guard], example: Sizes, agrees: Callable[[Sizes], bool | None]) -> list[Guard]:
    """The guards, corrected by whether the graph `agrees` with the module; None if either cannot run.

    A library's guard also admits each of its corners at which they agree. And where PyTorch assumes with no
    guard that a size is not 0 or 1, as in `squeeze()`, they disagree, and a guard is added.
    """
    own = [guard for guard in guards if not guard.is_a_librarys]

    def verdict(tried: Iterable[Sizes]) -> bool | None:
        verdicts = (agrees(sizes) for sizes in tried if all(guard.holds(sizes) for guard in own))
        return next((found for found in verdicts if found is not None), None)

    result = list(own)
    for guard in (guard for guard in guards if guard.is_a_librarys):
        fact = guard.fact
        for corner in _corners(guard) if fact.free_symbols <= example.keys() else ():
            is_outside = not guard._replace(fact=fact).holds({**example, **corner})
            if is_outside and verdict(x for x in _around(corner, example) if not guard.holds(x)):
                fact |= sympy.And(*(sympy.Eq(symbol, size) for symbol, size in corner.items()))
        result.append(guard._replace(fact=fact))
    return result + [
        Guard(sympy.Ne(symbol, size, evaluate=False), "from_torch", f"its check at size {size}")
        for symbol in example
        for size in (0, 1)
        if verdict(_around({symbol: size}, example)) is False
    ]
