"""A session's traced graph on disk, so that a later process needs neither the onnx package nor an import.

The key hashes the file's whole structure. The weights come from the file every time, so an entry is never
stale by them, unless the import looked at one: the entry then has its hash.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from graphc.backends import open_device
from graphc.errors import GraphcError
from graphc.ir.dtypes import Array, DType
from graphc.ir.graph import walk
from graphc.ir.node import Node, is_recording
from graphc.ir.sources import LEAF
from graphc.onnx.files import External, ModelFile
from graphc.onnx.interface import Interface
from graphc.passes.trace import Trace
from graphc.runtime import compilation_cache
from graphc.system.files import changed_at
from graphc.tensors.storage import HOST, Contents, Deferred, Storage

_WORTH_CACHING = 256  # nodes
_MOST_BYTES = 2**24  # of a structure, and of the values in an entry


class Imported(NamedTuple):
    trace: Trace
    interface: Interface


class _Weight(NamedTuple):
    number: int  # of its initializer
    shape: tuple[int, ...]
    dtype: DType


class _Entry(NamedTuple):
    imported: Imported  # without the trace's leaves
    leaves: list[Node | _Weight]
    externals: dict[int, External]
    digests: dict[int, bytes]  # of the data that the trace may depend on


def _digest(data: Array | bytes) -> bytes:
    return hashlib.sha256(data if isinstance(data, bytes) else data.data).digest()


def key_of(file: ModelFile, dims: Mapping[str, int]) -> str | None:
    """None where no entry can be trusted. While a function is traced, dims compare by that call's sizes."""
    if len(file.structure) > _MOST_BYTES or is_recording():
        return None
    # The onnx package defines some ops. Asking for its version takes longer than loading an entry.
    package = str(getattr(find_spec("onnx"), "origin", None))
    if not os.path.isfile(package):
        return None
    processor = open_device("cpu").identity  # the NCHWc ops' blocks follow it
    inputs = _digest(file.structure), file.name, dict(dims), package, changed_at(os.stat(package)), processor
    return compilation_cache.key_for(("ONNX import", *inputs))


@contextmanager
def unread_among(weights: Mapping[Storage, int]) -> Iterator[dict[Storage, int]]:
    """A copy of `weights`, which loses each one whose value the work inside takes."""
    unread, held = dict(weights), {storage: storage.contents for storage in weights}

    def taken(storage: Storage, contents: Contents) -> Array:
        unread.pop(storage, None)
        return contents.on(HOST)  # type: ignore[no-any-return]

    try:
        for storage, own in held.items():
            storage.contents = own and Contents(Deferred(own.shape, own.dtype, partial(taken, storage, own)))
        yield unread
    finally:
        for storage, own in held.items():
            storage.contents = own


def store(
    key: str,
    file: ModelFile,
    imported: Imported,
    weights: Mapping[Storage, int],
    unread: Mapping[Storage, int],
) -> None:
    """`weights` are the leaves that lie on the file's `data`, each with its number there."""
    trace = imported.trace
    own = (x for x in trace.leaves if x["storage"].contents and x["storage"] not in weights)
    is_covered = file.externals_read == list(file.externals.values())  # a subgraph's are in no key
    if (
        not is_covered
        or len(walk(trace.graph.roots)) < _WORTH_CACHING
        or sum(x.nbytes for x in own) > _MOST_BYTES
    ):
        return
    leaves = [
        _Weight(weights[x["storage"]], tuple(map(int, x.shape)), x.dtype) if x["storage"] in weights else x
        for x in trace.leaves
    ]
    digests = {number: _digest(file.data[number]) for number in file.data.keys() - unread.values()}
    bare = imported._replace(trace=replace(trace, leaves=()))
    compilation_cache.store(key, _Entry(bare, leaves, file.externals, digests))


def _leaf(weight: _Weight, file: ModelFile) -> Node:
    value = file.data[weight.number].view(weight.dtype).reshape(weight.shape)
    return LEAF(storage=Storage(Contents(value)), shape=weight.shape, dtype=weight.dtype)


def load(key: str, file: ModelFile) -> Imported | None:
    """The graph, on the weights that the file has now. Its external data joins the file's `data`."""
    entry: _Entry | None = compilation_cache.load(key)
    if entry is None:
        return None
    try:
        for number, external in entry.externals.items():
            file.external_data(number, external, file.name)
    except GraphcError:  # the import says which tensor it is
        return None
    if any(_digest(file.data[number]) != digest for number, digest in entry.digests.items()):
        return None
    leaves = tuple(_leaf(x, file) if isinstance(x, _Weight) else x for x in entry.leaves)
    return entry.imported._replace(trace=replace(entry.imported.trace, leaves=leaves))
