"""Keeping prints alive. No value depends on one, so it is tied to results, or told to the open recording."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.node import recording
from graphc.ir.sources import AFTER
from graphc.tensors.core import Tensor
from graphc.tensors.operands import apply


def with_prints(recorded: recording, results: Sequence[Tensor]) -> list[Tensor]:
    """The results of a function, in programs that also make the prints that it made under this recording."""
    for done in recorded.prints:
        results = [apply(AFTER, result, done) for result in results]
    return list(results)


def after_print(results: Sequence[Tensor], done: Tensor) -> list[Tensor]:
    """The results, in programs that make this print. So does the function that is being traced, if any is."""
    if recorded := recording.innermost():
        recorded.prints.append(done)
    return [apply(AFTER, result, done) for result in results]


def split_off_prints(results: Sequence[Tensor], count: int) -> list[Tensor]:
    """The first `count` results of a loop or a branch. It has one more if its bodies print."""
    return after_print(results[:count], results[count]) if results[count:] else list(results)


def is_print(value: object) -> bool:
    return isinstance(value, Tensor) and value.node.op is AFTER
