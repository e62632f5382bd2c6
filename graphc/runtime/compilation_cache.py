"""The compilation cache: whole compilations on disk, so that a later process skips passes and lowering.

A stale entry would give wrong results, so the key is no chosen set of fields. It hashes the pickle of all the
compilation's inputs, and graphc's source. Where either cannot be trusted, the cache is not used. An entry is
a pickle too, which is as safe to load as the machine code beside it.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np

from graphc.backends import disk_cache
from graphc.ir.graph import collector_paused, postorder
from graphc.ir.node import Node, Op, restored
from graphc.symbolic import Atom, Dim
from graphc.system.files import changed_at

Result = TypeVar("Result")
_PACKAGE = Path(__file__).parents[1]
_BEFORE_IMPORT = time.time() - time.thread_time()
_VERSIONS = sys.version, np.__version__, ml_dtypes.__version__
# A pickle names classes and functions, and only these packages' meanings are part of the key.
_KNOWN_PACKAGES = {"graphc", "numpy", "ml_dtypes", "builtins", "functools", "pkgutil"}
_INTERNED = Node, Op, Dim, Atom, np.dtype, type, FunctionType


def _change_times() -> dict[str, float]:
    times: dict[str, float] = {}
    try:
        for folder, subfolders, names in os.walk(_PACKAGE):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            paths = (f"{folder}{os.sep}{name}" for name in names if name.endswith(".py"))
            times |= {path: changed_at(os.stat(path)) for path in paths}
    except OSError:
        return {}
    return times


# Old times alone prove nothing: a moved folder or link puts another release's old files in their place.
_AT_IMPORT = _change_times()
_digests: dict[tuple[tuple[str, float], ...], str] = {}  # by the files' times, so that they are read once


def _digest_of(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as stream:
            digest.update(os.path.basename(path).encode() + stream.read())
    return digest.hexdigest()


def _source_digest() -> str | None:
    """None unless the files are those that this process is running."""
    times = tuple(_AT_IMPORT.items())
    with suppress(OSError):
        digest = _digests.get(times) or _digest_of(sorted(_AT_IMPORT))
        if _AT_IMPORT and max(_AT_IMPORT.values()) < _BEFORE_IMPORT and _change_times() == _AT_IMPORT:
            return _digests.setdefault(times, digest)
    return None


def _op_names() -> dict[Op, str]:
    """Where each of graphc's ops is defined: in the first module that finished loading with it."""
    return {
        value: f"{module_name}:{name}"
        for module_name, module in reversed(sys.modules.copy().items())
        if module_name.startswith("graphc.")
        for name, value in vars(module).copy().items()
        if isinstance(value, Op)
    }


def _node(earlier: list[Node], *parts: Any) -> Node:
    return restored(*parts)


class _Pickler(pickle.Pickler):
    """Nodes come back interned, and ops and dtypes as themselves."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._op_names, self._listed = dict[Op, str](), set[Node]()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is Node:
            parts = item.op, item.inputs, item.attributes, item.shape, item.dtype
            return _node, (self._unlisted_under(item), *parts)
        if isinstance(item, Op):
            self._op_names = self._op_names or _op_names()
            if item not in self._op_names:
                raise pickle.PicklingError(f"{item} is not one of graphc's ops")
            return resolve_name, (self._op_names[item],)
        if (
            item is object
            or str(getattr(item, "__module__", "builtins")).split(".")[0] not in _KNOWN_PACKAGES
        ):
            raise pickle.PicklingError(f"{item!r} may mean something else in another process")
        if isinstance(item, np.dtype) and item == np.dtype(item.type):
            return np.dtype, (item.type,)
        return NotImplemented

    def _unlisted_under(self, node: Node) -> list[Node]:
        """These are written first, inputs before readers, so that a deep graph needs no deep recursion."""
        if node in self._listed:
            return []
        order = postorder([node], lambda node: [x for x in node.inputs if x not in self._listed])
        self._listed.update(order)
        return order[:-1]


class _KeyPickler(_Pickler):
    """Gives the same bytes whichever equal strings and tuples happen to be one object. Nothing loads them."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.fast, self._numbers = True, dict[object, int]()

    def persistent_id(self, item: object) -> int | None:
        if isinstance(item, _INTERNED):
            if item in self._numbers:
                return self._numbers[item]
            self._numbers[item] = len(self._numbers)
        return None


def _pickled(item: object, pickler: type[_Pickler] = _Pickler) -> bytes | None:
    stream = io.BytesIO()
    try:
        pickler(stream).dump(item)
    except (pickle.PicklingError, AttributeError, RecursionError, TypeError, ValueError):
        return None
    return stream.getvalue()


def key_for(inputs: object) -> str | None:
    """For what depends on `inputs` and graphc's source alone. None if either cannot be trusted."""
    source, pickled_inputs = _source_digest(), _pickled(inputs, _KeyPickler)
    if source is None or pickled_inputs is None:
        return None
    return disk_cache.key_for("compilation", *_VERSIONS, source, hashlib.sha256(pickled_inputs).hexdigest())


@collector_paused()
def load(key: str) -> Any:
    """None if there is no such entry, or it does not load."""
    if entry := disk_cache.read(key):
        with suppress(Exception):
            return pickle.loads(entry)
    return None


def store(key: str, value: object) -> None:
    if entry := _pickled(value):
        disk_cache.write(key, entry)


def cached(inputs: object, compute: Callable[[], Result]) -> Result:
    """What `compute` gives, or once gave for these `inputs`."""
    if (key := key_for(inputs)) is None:
        return compute()
    if (result := load(key)) is None:
        store(key, result := compute())
    return cast(Result, result)
