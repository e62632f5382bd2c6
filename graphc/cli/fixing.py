"""Loading an ONNX file that needs some dims or inputs fixed, with those on the command line."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field

import graphc as gc
from graphc.cli.inputs import Arguments
from graphc.importing.model import Model
from graphc.importing.refusals import LARGEST_FIXED, UnsupportedError
from graphc.ir.dtypes import Array
from graphc.ir.node import Node
from graphc.symbolic import Dim


@dataclass
class Fixed:
    """What was built into the graph, and so is no longer among the program's inputs and dims."""

    dims: dict[str, int] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)
    inputs: dict[str, Node] = field(default_factory=dict)  # as the file declares those of `values`

    def __str__(self) -> str:
        settings = self.dims | {name: value.tolist() for name, value in self.values.items()}
        return ", ".join(f"{name}={value}" for name, value in settings.items())


def _offered(options: argparse.Namespace, arguments: Arguments) -> Fixed:
    """All that the command line could fix."""
    from graphc.onnx.importer import declared_inputs
    from graphc.onnx.reading import Source

    declared = {name: x.node for name, x in declared_inputs(Source(options.model)).items()}
    values = arguments.values(declared)
    dims = {
        str(size): actual
        for name, value in values.items()
        for size, actual in zip(declared[name].shape, value.shape)
        if isinstance(size, Dim)
    }
    small = {name: value for name, value in values.items() if value.size <= LARGEST_FIXED}
    return Fixed(dims | dict(options.dim), small, declared)


def loaded(options: argparse.Namespace, arguments: Arguments) -> tuple[Model, Fixed]:
    """Nothing is fixed unless a refusal asks for it."""
    fixed, offered = Fixed(), None
    while True:
        try:
            return gc.onnx.load(options.model, dims=fixed.dims, constants=fixed.values), fixed
        except UnsupportedError as error:
            if error.cure is None:
                raise
            offered = offered or _offered(options, arguments)
            if error.cure and error.cure <= offered.values.keys() - fixed.values.keys():
                fixed.values |= {name: offered.values[name] for name in sorted(error.cure)}
                fixed.inputs |= {name: offered.inputs[name] for name in error.cure}
            elif not error.cure and fixed.dims != offered.dims:
                fixed.dims = offered.dims
            else:
                raise UnsupportedError(
                    f"{error}\nHere, --dim fixes a dim, and --input an input of up to {LARGEST_FIXED} values."
                ) from None
