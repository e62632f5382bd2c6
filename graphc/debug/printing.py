"""`print`. Its format is taken apart as the graph is built, so a run or a file only fills in numbers."""

from __future__ import annotations

import builtins
import re
from collections.abc import Sequence
from string import Formatter
from typing import Any

import numpy as np

from graphc.control.prints import after_print
from graphc.control.trees import flattened, tree_map
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.checks import expect
from graphc.ir.dtypes import Array, DType
from graphc.ir.host import HostFunction
from graphc.ir.node import Node, Type, recording
from graphc.symbolic import Dim
from graphc.tensors.core import Tensor
from graphc.tensors.host import host_call
from graphc.tensors.operands import as_tensor


def _shown(value: Array, spec: str) -> str:
    if value.dtype == dtypes.bfloat16:
        value = value.astype(dtypes.float32)
    if not spec:
        return str(value)
    return np.array2string(value, formatter={"all": lambda x: format(np.asarray(x).item(), spec)})


def _can_show(dtype: DType, spec: str) -> bool:
    if re.search(r"\d{4}|c$", spec):  # a line of any length, or a code point that may not exist
        return False
    try:
        _shown(np.zeros((), dtype), spec)
    except ValueError:
        return False
    return True


def _results(wanted: Node, *values: Node, texts: Sequence[str], places: object) -> list[Type]:
    """`texts` has each value's format spec between the words before it and those after it."""
    expect(wanted.dtype == dtypes.bool_, "its first input is no bool")
    expect(all(x.shape[: len(wanted.shape)] == wanted.shape for x in values), "its inputs' batches differ")
    expect(len(texts) == 2 * len(values) + 1, "its texts do not fit its inputs")
    expect(all(_can_show(x.dtype, spec) for x, spec in zip(values, texts[1::2])), "a format spec is wrong")
    return [(wanted.shape, dtypes.bool_)]


def _run(call: Node, wanted: Array, *values: Array) -> list[Array]:
    for index in map(tuple, np.argwhere(wanted)):
        parts = list(call["texts"])
        parts[1::2] = [_shown(np.asarray(x[index]), spec) for x, spec in zip(values, parts[1::2])]
        builtins.print("".join(parts), flush=True)
    return [wanted]


_PRINT = HostFunction("print", _results, _run, harmless=lambda wanted: False)


class _Gap:
    """Where a tensor's value goes in a text."""

    def __repr__(self) -> str:
        return "\0<value>\0"


def _waits_for_a_run(value: object) -> bool:
    return any(isinstance(leaf, Tensor | Dim) for leaf in flattened(value)[1])


class _Fields(Formatter):
    """Formats what is known now, and leaves a gap for each tensor or dim."""

    def __init__(self) -> None:
        self.tensors, self.specs = list[Tensor](), list[str]()

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return value if _waits_for_a_run(value) else super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        if not _waits_for_a_run(value):
            return format(value, format_spec)
        return repr(tree_map(lambda leaf: self._gap_for(leaf, format_spec), value))

    def _gap_for(self, leaf: object, spec: str) -> object:
        if not isinstance(leaf, Tensor | Dim):
            return leaf
        self.tensors.append(tensor := as_tensor(leaf, "print"))
        self.specs.append(spec)
        if not _can_show(tensor.dtype, spec):
            raise ValueError(f"{spec!r} is no format for {tensor.dtype}")
        return _Gap()


def print(format: str, /, *tensors: Any, **named: Any) -> Any:
    """Show `format.format(*tensors, **named)` during each run, with the tensors' values.

    In a function that graphc traces, such as a loop's body, the statement is enough. Elsewhere go on with the
    result, which is the first tensor: only programs that use it print. A spec, as in `{:.2f}`, is for each
    element.
    """
    if not isinstance(format, str):
        raise UsageError(
            f'print: the format comes first, as in gc.debug.print("x is {{}}", x), not {format!r}'
        )
    fields = _Fields()
    try:
        first, *words = fields.vformat(format, tensors, named).split(repr(_Gap()))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"print: cannot fill in {format!r}: {type(error).__name__}: {error}") from None
    given = [x for x in flattened((tensors, named))[1] if isinstance(x, Tensor)][:1]
    if not given and not recording.innermost():
        raise UsageError("print: outside a traced function it needs a tensor, and only that result prints")
    texts = [first, *(text for pair in zip(fields.specs, words, strict=True) for text in pair)]
    (done,) = host_call(_PRINT, as_tensor(True, "print"), *fields.tensors, texts=texts, has_effect=True)
    return next(iter(after_print(given, done)), None)
