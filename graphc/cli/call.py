"""The values that a model is called with: those on the command line, and made-up ones for the rest."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass
from typing import Any

from graphc.backends import host_memory
from graphc.cli import made_up
from graphc.cli.inputs import mistake
from graphc.cli.subject import Subject
from graphc.cli.terminal import note
from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import Array
from graphc.ir.graph import walk
from graphc.runtime.binding import dim_value
from graphc.symbolic import Evaluator, variables


@dataclass(frozen=True)
class Call:
    values: dict[str, Any]  # the inputs and dims
    dims: dict[str, int]
    facts: dict[str, Any]  # what every answer about a run begins with


def given(subject: Subject) -> tuple[dict[str, Array], dict[str, int]]:
    """The inputs on the command line, and the dims that it gives or implies."""
    options, declared = subject.options, subject.inputs
    inputs = subject.arguments.values(declared | subject.fixed.inputs)
    dims = {name: dim_value(name, size) for name, size in options.dim if name not in subject.fixed.dims}
    if unknown := sorted(dims.keys() - subject.trace.dims):
        raise UsageError(f"the model has no dim {unknown[0]!r}; its dims are {subject.program.dims}")
    inputs = {name: value for name, value in inputs.items() if name in declared}
    held = {name: leaf["storage"].contents for name, leaf in declared.items()} | inputs
    shapes = {name: value.shape for name, value in held.items() if value is not None}
    for name, shape in shapes.items():
        if len(shape) != len(declared[name].shape):
            raise ShapeError(
                f"input '{name}' has shape {declared[name].shape}, but the value has shape {shape}"
            )
    return inputs, made_up.implied_dims(
        subject.trace, {declared[name]: shapes[name] for name in shapes}, dims
    )


def spelt(dims: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in dims.items())


def _make_up(subject: Subject, names: list[str], dims: dict[str, int]) -> dict[str, Array]:
    sizes, leaves = Evaluator(dims), [subject.inputs[name] for name in names]
    shapes = [tuple(max(size, 0) for size in sizes.shape(leaf.shape)) for leaf in leaves]
    host_memory.require(
        12 * sum(map(math.prod, shapes)), "making up the inputs"
    )  # drawn wide, then converted
    limits, seed = made_up.index_limits(subject.trace, sizes), subject.options.seed
    return {
        name: made_up.value(name, shape, leaf.dtype, limits.get(leaf), seed)
        for name, shape, leaf in zip(names, shapes, leaves)
    }


def _broadcasting_call(subject: Subject) -> Call | None:
    """If every input is given, and a variant of the program takes them. Each dim counts at its largest."""
    program, values = subject.program, subject.arguments.values(subject.inputs | subject.fixed.inputs)
    values = {name: value for name, value in values.items() if name in subject.inputs}
    is_whole = len(values) == len(subject.inputs) and not subject.options.dim
    if not is_whole or not any(program._variants.candidates(program._runner, values)):
        return None
    axes = (pair for name, x in values.items() for pair in zip(map(str, subject.inputs[name].shape), x.shape))
    dims = {name: size for name, size in sorted(axes) if name in program.dims}
    return Call(values, dims, subject.facts | {"dims": dims, "made_up": []})


def call_for(subject: Subject, *, guess: bool = True) -> Call:
    """Without `guess`, nothing that matters is made up beside real inputs, or at a size that nobody gave."""
    try:
        call = _usual_call(subject, guess)
        subject.program._runner.sizes(call.values)
    except ShapeError:
        if other := _broadcasting_call(subject):
            return other
        raise
    return call


def _usual_call(subject: Subject, guess: bool) -> Call:
    trace, (inputs, known) = subject.trace, given(subject)
    dims = made_up.all_dims(trace, subject.inputs, known)
    absent = {
        name: x for name, x in subject.inputs.items() if name not in inputs and not x["storage"].contents
    }
    read = {trace.leaves[number] for number in trace.read}
    missing = [name for name, leaf in absent.items() if leaf in read]
    if not guess:
        if missing and inputs and not subject.options.dim:
            raise mistake(subject.inputs, f"no --input gives {', '.join(map(repr, missing))}")
        used = set(map(str, variables(*(size for node in walk(trace.graph.roots) for size in node.formulas))))
        if sizes := [shlex.quote(f"{name}={dims[name]}") for name in dims if name in used - known.keys()]:
            raise mistake(
                subject.inputs, f"give inputs with --input, or sizes, as in --dim {' --dim '.join(sizes)}"
            )
    if missing:
        names = ", ".join(missing[:4]) + f" and {len(missing) - 4} more" * (len(missing) > 4)
        note(f"made up {names}" + f" at {spelt(dims)}" * bool(dims))
    values = {**dims, **inputs, **_make_up(subject, list(absent), dims)}
    return Call(values, dims, subject.facts | {"dims": dims, "made_up": missing})
