"""What an import gives, and what it refuses with."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass

from graphc.errors import FormatError, GraphcError, ShapeError
from graphc.tensors import Tensor


@dataclass(frozen=True)
class Model:
    """An imported graph. Both dicts are by name, in the file's order."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class UnsupportedError(FormatError, NotImplementedError):
    """A model is valid, but uses something that graphc cannot run."""


class DataDependentError(UnsupportedError, ShapeError):
    """A shape depends on data. It would not, if these `inputs` were constants."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)


class _MissingPackageError(GraphcError, ModuleNotFoundError):
    pass


def needed(package: str, caller: str) -> None:
    if importlib.util.find_spec(package) is None:
        extra = ", which is graphc's `onnx` extra" * (package == "onnx")
        raise _MissingPackageError(
            f"{caller} needs the {package} package{extra}: pip install {package}", name=package
        )
