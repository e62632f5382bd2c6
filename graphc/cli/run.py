"""Run a model once, and show or save its outputs."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from graphc.backends import host_memory
from graphc.cli import arrays
from graphc.cli.call import call_for
from graphc.cli.options import add_model, path
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step, table
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.program.codecs import decoded
from graphc.weights.kinds import Kind

_SHOWN = 5
_JSON_BYTES = 100  # for one value, as a Python number and then as text


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--output", "-o", type=path, metavar="FILE", help="a .npy, .npz or .safetensors file for the outputs"
    )
    parser.set_defaults(saves=[Kind.WEIGHTS])


def _plain(array: Array) -> Array:
    """In a dtype that NumPy's files hold."""
    if array.dtype == object:
        return array.astype(str)
    return (
        array
        if array.dtype in dtypes.WITH_COMPLEX
        else array.astype("int8" if "int" in array.dtype.name else "float32")
    )


def _values(array: Array) -> Any:
    return (array.astype(dtypes.working(array.dtype)) if array.dtype in dtypes.ALL else array).tolist()


def _row(name: str, array: Array) -> list[object]:
    def shown(values: Any) -> str:
        return " ".join(
            f"{x:.5g}" if isinstance(x, float | complex) else str(x)
            for x in _values(np.array(values, array.dtype))
        )

    with np.errstate(invalid="ignore"):
        has_order = array.size and array.dtype in dtypes.ALL
        extremes = [shown([array.min()]), shown([array.max()])] if has_order else ["", ""]
    return [
        name,
        array.dtype,
        array.shape,
        *extremes,
        shown(array.flat[:_SHOWN]) + " ..." * (array.size > _SHOWN),
    ]


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    if options.output:
        arrays.check_writable(subject.output_names, options.output)
    call = call_for(subject, guess=False)
    with step("running"):
        codes = subject.run(call.values)
    results = dict(zip(codes, map(_plain, decoded(subject.program._written.outputs, codes.values(), {}))))
    text = table(
        [["output", "dtype", "shape", "min", "max", "values"], *map(_row, results, results.values())]
    )
    outputs: dict[str, Any] = {name: {"dtype": str(y.dtype), "shape": y.shape} for name, y in results.items()}
    if options.output:
        arrays.write(results, options.output)
        text += f"\nwrote {options.output}"
    elif options.json:
        host_memory.require(_JSON_BYTES * sum(y.size for y in results.values()), "--json without --output")
        outputs = {name: outputs[name] | {"values": _values(y)} for name, y in results.items()}
    return Answer(text, call.facts | {"outputs": outputs, "file": options.output})
