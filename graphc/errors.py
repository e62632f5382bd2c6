"""The errors that graphc raises. Each is also the built-in that a caller would catch."""

import numpy as np


class GraphcError(Exception):
    """The base of every error that graphc raises on purpose."""


class ShapeError(GraphcError, ValueError):
    """Shapes or dims do not fit together."""


class DTypeError(GraphcError, TypeError):
    """A dtype is unknown, or an op or input cannot take it."""


class IndexRangeError(GraphcError, IndexError):
    """An index lies outside its axis."""


class DeviceError(GraphcError, RuntimeError):
    """A device is missing, or cannot build or run a program."""


class FormatError(GraphcError, ValueError):
    """A file is damaged, or is not what it was opened as."""


class LimitError(GraphcError, MemoryError):
    """A run needs more memory than there is, or sizes that overflow."""


class LinAlgError(GraphcError, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or its factorization does not converge."""


class NaNError(GraphcError, FloatingPointError):
    """`check_nans` has found one."""


class UsageError(GraphcError, ValueError, TypeError):
    """A call cannot work as written: a missing input, an unknown option, a habit from eager arrays."""
