"""A module's parameters and buffers, as leaves that read PyTorch's memory and follow its writes."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphc.ir import dtypes
from graphc.program.program import Program
from graphc.pytorch.arrays import as_array, row_major
from graphc.tensors.storage import Contents, Storage
from graphc.weak import when_freed

_SAMPLES = 8


class Weight(NamedTuple):
    storage: Storage
    order: tuple[int, ...] | None  # of its axes in memory
    is_packed: bool  # programs keep copies that are made from it


class _Borrowed:
    """One version of a tensor. Programs share it, and so share its packed copies."""

    def __init__(self, tensor: Any, order: tuple[int, ...] | None) -> None:
        self.stamp = _stamp(tensor, order)
        array = as_array(row_major(tensor.detach(), order))
        self.contents = Contents(array)
        # A write through `.data` leaves the version as it was, so some values are watched too.
        words = array.reshape(-1).view(dtypes.unsigned(array.dtype))
        self.samples = words[:: words.size // _SAMPLES | 1].data
        self.sampled = self.samples.tobytes()


def _stamp(tensor: Any, order: tuple[int, ...] | None) -> tuple[object, ...]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, tensor.shape, order


_borrowed: dict[int, _Borrowed] = {}  # by the tensor's id


_stepped = object()  # a new one whenever an optimizer has written to one of those


def _after_step(optimizer: Any, *arguments: Any) -> None:
    """A fused optimizer leaves versions as they were, and may change only a few values."""
    global _stepped
    if not torch.compiler.is_compiling():  # a compiled step counts its writes
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and (found := _borrowed.get(id(parameter))):
                    found.stamp, _stepped = (), object()


register_optimizer_step_post_hook(_after_step)


def _current(tensor: Any, order: tuple[int, ...] | None) -> _Borrowed:
    found = _borrowed.get(id(tensor))
    if found is None:
        when_freed(tensor, _borrowed.pop, id(tensor), None)
    if found is None or found.stamp != _stamp(tensor, order) or found.samples.tobytes() != found.sampled:
        found = _borrowed[id(tensor)] = _Borrowed(tensor, order)
    return found


class WeightedRunner:
    """A program on one module's weights. One that is not packed is read in place, so only a move matters."""

    def __init__(self, program: Program, weights: Sequence[Weight]) -> None:
        own = {weight.storage: Storage(name=weight.storage.name) for weight in weights}
        self._weights = [weight._replace(storage=own[weight.storage]) for weight in weights]
        self._runner = program._runner.with_storages(own)
        self.memory = self._runner.device.memory
        self._lock = threading.Lock()
        self._stepped = _stepped
        self._addresses: list[int] = []
        self._counted: list[int] = []  # the packed ones that have a version
        self._versions: list[int] = []
        self._samples: list[memoryview] = []
        self._sampled: list[bytes] = []

    def run(self, tensors: Sequence[Any], values: Mapping[str, Any], fetch: bool) -> list[Any]:
        with self._lock:
            self._follow(tensors)
            return (fetch and self._runner.repeated(values)) or self._runner.run(values, fetch)

    def _follow(self, tensors: Sequence[Any]) -> None:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if (
            addresses == self._addresses
            and self._stepped is _stepped
            and [tensors[at]._version for at in self._counted] == self._versions
            and list(map(memoryview.tobytes, self._samples)) == self._sampled
        ):
            return
        packed, self._stepped = [], _stepped
        for at, (weight, tensor) in enumerate(zip(self._weights, tensors)):
            if weight.is_packed or not self._addresses or addresses[at] != self._addresses[at]:
                borrowed = _current(tensor, weight.order)
                packed += [(at, borrowed)] if weight.is_packed else []
                if weight.storage.contents is not borrowed.contents:
                    weight.storage.write(borrowed.contents)
        self._counted = [at for at, _ in packed if not tensors[at].is_inference()]
        self._versions = [tensors[at]._version for at in self._counted]
        self._samples = [borrowed.samples for _, borrowed in packed]
        self._sampled = [borrowed.sampled for _, borrowed in packed]
        self._addresses = addresses
