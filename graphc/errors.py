"""The errors that graphc raises. Each is also the built-in that a caller would catch."""

import importlib.util
from contextlib import suppress

import numpy as np

_EXTRAS = {"onnx": "onnx", **dict.fromkeys(("gguf", "huggingface_hub", "jinja2", "tokenizers"), "hub")}
_SERIES = {"gguf": "0.19.", "tokenizers": "0."}  # other versions have another interface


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
    """`check_nans` has found one, or a language model's logits are not finite."""


class UsageError(GraphcError, ValueError, TypeError):
    """A call cannot work as written: a missing input, an unknown option, a habit from eager arrays."""


class _MissingPackageError(GraphcError, ModuleNotFoundError):
    pass


def needed(package: str, caller: str) -> None:
    series = _SERIES.get(package)
    remedy = f"pip install '{package}=={series}*'" if series else f"pip install {package}"
    if importlib.util.find_spec(package) is None:
        extra = f", which is graphc's `{_EXTRAS[package]}` extra" if package in _EXTRAS else ""
        raise _MissingPackageError(f"{caller} needs the {package} package{extra}: {remedy}", name=package)
    if series:
        from importlib.metadata import PackageNotFoundError, version  # slow to import

        with suppress(PackageNotFoundError):
            if not (found := version(package)).startswith(series):
                raise _MissingPackageError(f"{caller} cannot use {package} {found}: {remedy}", name=package)
