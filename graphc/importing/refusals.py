"""What an import refuses with."""

from __future__ import annotations

from collections.abc import Iterable

from graphc.errors import FormatError, ShapeError

LARGEST_FIXED = 64  # an input with more elements is data, and no shape


class UnsupportedError(FormatError, NotImplementedError):
    """A model is valid, but uses something that graphc cannot run."""

    def __init__(self, message: str, cure: Iterable[str] | None = None) -> None:
        super().__init__(message)
        # If fixed dims would lift the refusal: the inputs that must also be constants.
        self.cure = None if cure is None else frozenset(cure)


class DataDependentError(UnsupportedError, ShapeError):
    """A shape, a branch or a loop depends on data."""
