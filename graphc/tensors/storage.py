"""A leaf's value. The graph holds no data: a leaf node only points here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, Protocol
from weakref import ref

import numpy as np

from graphc.ir.dtypes import Array, DType, as_dtype
from graphc.system import forks


class Buffer(Protocol):
    """A row-major array in some memory. On the host it is a NumPy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...


class Memory(Protocol):
    """Where buffers live. Neither transfer need copy, so a caller that will write makes its own copy."""

    def upload(self, array: Array) -> Any: ...

    def download(self, buffer: Any) -> Array: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A buffer whose rows are yet to be set."""

    def copy(self, buffer: Any) -> Any: ...

    def row(self, buffer: Any, number: int) -> Any:
        """One index of the first axis, to read."""

    def set_row(self, buffer: Any, number: int, row: Any) -> None: ...

    def borrow(self, value: Any, dtype: DType, what: str, *, copy: bool = False) -> Any:
        """Another library's GPU array as a buffer, if it lies in this memory already. Otherwise None."""
        return None

    def dlpack_device(self, buffer: Any, wanted: tuple[int, int] | None) -> tuple[int, int] | None:
        """The GPU on which `export` hands the buffer out; or None, to hand out a copy on the host."""
        return None

    def export(self, buffer: Any, *, copy: bool | None = None, max_version: Any = None) -> Any:
        """A DLPack capsule."""
        return None


class _HostMemory(Memory):
    def upload(self, array: Array) -> Array:
        return array

    def download(self, buffer: Array) -> Array:
        return buffer

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def copy(self, buffer: Array) -> Array:
        return buffer.copy()

    def row(self, buffer: Array, number: int) -> Array:
        return buffer[number, ...]

    def set_row(self, buffer: Array, number: int, row: Array) -> None:
        buffer[number] = row


HOST: Memory = _HostMemory()


@dataclass(frozen=True)
class Deferred:
    """A value that takes no room until it is needed. `make` gives the same one every time."""

    shape: tuple[int, ...]
    dtype: DType
    make: Callable[[], Array]


class _Nowhere(_HostMemory):
    def download(self, buffer: Any) -> Array:
        return buffer.make()  # type: ignore[no-any-return]


_NOWHERE: Memory = _Nowhere()


class Contents:
    """One version of a value: the copy that was written, and whatever has been derived from it since."""

    __slots__ = ("__weakref__", "_copies", "derived", "dtype", "has_dependants", "shape")

    def __init__(self, buffer: Buffer, memory: Memory = HOST) -> None:
        self.shape, self.dtype = buffer.shape, buffer.dtype
        self._copies: dict[Memory, Any] = {_NOWHERE if type(buffer) is Deferred else memory: buffer}
        self.derived: dict[Hashable, Any] = {}
        self.has_dependants = False  # copies or prepared weights, which an update in place leaves stale

    def on(self, memory: Memory) -> Any:
        """The value as a buffer in `memory`. It is shared: only a program's update may write to it."""
        buffer = self._copies.get(memory)
        if buffer is None:
            self.has_dependants = True
            home, original = self.original
            buffer = self._copies[memory] = memory.upload(home.download(original))
        return buffer

    @property
    def is_deferred(self) -> bool:
        return _NOWHERE in self._copies

    def once_on(self, memory: Memory) -> Any:
        """`on`, for a reader that derives all that it needs: a deferred value is not kept for it."""
        if not self.is_deferred or (memory is not HOST and memory in self._copies):
            return self.on(memory)
        return memory.upload(self._copies[_NOWHERE].make())

    @property
    def original(self) -> tuple[Memory, Any]:
        return next(iter(self._copies.copy().items()))

    def is_only(self, buffer: Buffer) -> bool:
        """Whether `buffer` is all that there is of it."""
        return not self.has_dependants and next(iter(self._copies.values())) is buffer

    def to_numpy(self) -> Array:
        return np.array(self.on(HOST))


_serials = count()


class Storage:
    """The one value of a leaf. A write swaps in new `Contents`, which drops every derived copy."""

    # Changes with every write to any leaf, so that a run can mostly skip looking at its own.
    last_write: ClassVar[object] = object()

    def __init__(self, contents: Contents | None = None, *, name: str | None = None, random: bool = False):
        self.contents = contents
        self.name = name  # only inputs have one
        self.random = random  # a stream's key, drawn afresh for each run
        self.trainable = False
        self.default_for: str | None = None  # a weight that a call may replace, by this name
        self.serial = next(_serials)  # orders a program's inputs
        self.update_lock = threading.RLock()  # held by a call that updates the leaf, throughout
        _living.add(ref(self, _living.discard))

    def write(self, contents: Contents) -> None:
        with self.update_lock:
            self.contents = contents
            Storage.last_write = object()

    def snapshot(self) -> Array | None:
        """A copy of the value, from between two updates."""
        with self.update_lock:
            return None if self.contents is None else self.contents.to_numpy()

    def __reduce__(self) -> tuple[Callable[..., Storage], tuple[Any, ...]]:
        """Tensors and programs that share a storage, and are copied together, share its copy."""
        return _restored, (self.snapshot(), self.name, self.random, self.trainable, self.serial)

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        restore, arguments = self.__reduce__()
        return restore(*arguments)  # the snapshot needs no second copy


@contextmanager
def between_updates(storages: Iterable[Storage]) -> Iterator[None]:
    """No run writes them meanwhile, so they hold the state between two steps, and need no copy."""
    with ExitStack() as locks:
        for storage in sorted(storages, key=id):  # the order in which a run takes them
            locks.enter_context(storage.update_lock)
        yield


def _restored(value: Array | None, name: str | None, random: bool, trainable: bool, serial: int) -> Storage:
    if value is not None:
        # An unpickled dtype is a new object, and an out-of-band buffer may be read-only.
        value = np.require(value, requirements=["C", "A", "W"]).view(as_dtype(value.dtype))
    storage = Storage(None if value is None else Contents(value), name=name, random=random)
    storage.trainable, storage.serial = trainable, serial
    return storage


_living: set[ref[Storage]] = set()  # not a `WeakSet`: see `graphc.weak`


def _forget_other_threads() -> None:
    """A forked child has none of the threads that may have held these locks."""
    for reference in _living.copy():
        if storage := reference():
            storage.update_lock = threading.RLock()


forks.in_child(_forget_other_threads)
