"""Data-parallel training on MPI. Every process runs the same script, on its own part of each batch.

Invariants:
- Every exchange opens with a meeting, at which each rank says what it is about to do. Leaving is one too, so
  no rank waits for another that has gone, or that is doing something else.
- The ranks hold the same weights, optimizer state and random state, so one rank's checkpoint resumes all.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import TracebackType
from typing import Any

import numpy as np

from graphc.backends import gpus
from graphc.errors import DeviceError, GraphcError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.nn import Module
from graphc.optim import Optimizer, clip_by_global_norm
from graphc.optim.gradients import as_weight, gradients_of, trainable
from graphc.program.program import Program
from graphc.system.quotas import allowed_cores, cpu_quota, usable_cores
from graphc.tensors import Tensor, creation
from graphc.tensors.operands import Operand
from graphc.tensors.random import branch, keys
from graphc.training.data import equally_long

_LAUNCHER_VARIABLES = ("PMI_RANK", "PMIX_RANK")  # MPICH, Intel MPI, Open MPI and Slurm each set one
_BUCKET_BYTES = 25 * 2**20
_LEAVING = "exiting"


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"this is an MPI job, so it needs graphc's `mpi` extra: {error}") from None
    return MPI


class World:
    """This process's place in the job: its `rank` of `size`, and its share of the machine. See `init`."""

    def __init__(self) -> None:
        self.rank, self.size, self._local_rank = 0, 1, 0
        self.threads = usable_cores()
        self._peers: Any = None
        if os.environ.keys() & _LAUNCHER_VARIABLES:
            self._join()

    def _join(self) -> None:
        self._peers = _mpi().COMM_WORLD.Dup()
        self.rank, self.size = self._peers.rank, self._peers.size
        machine = self._peers.Split_type(_mpi().COMM_TYPE_SHARED)
        # A launcher that binds ranks to cores has done the sharing already.
        own = allowed_cores()
        share = len(own) // sum(bool(cores & own) for cores in machine.allgather(own))
        if quota := cpu_quota():  # a container's, which its ranks share however they are bound
            share = min(share, quota // machine.size)
        self._local_rank, self.threads = machine.rank, max(share, 1)
        self._report, sys.excepthook = sys.excepthook, self._fail
        atexit.register(self._leave)

    def _fail(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            print(f"rank {self.rank} of {self.size} failed:", file=sys.stderr)
            self._report(kind, error, trace)
        finally:
            self._abort()

    def _abort(self) -> None:
        try:
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.3)  # the launcher drops what it has not passed on yet
        finally:
            self._peers.Abort(1)

    def _leave(self) -> None:
        if _mpi().Is_finalized():
            return
        try:
            self._meet(_LEAVING)
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            self._abort()

    def _meet(self, purpose: str, value: object = None) -> list[Any]:
        """Every rank's `value`, provided that all are here for one purpose."""
        answers = [(purpose, value)] if self._peers is None else self._peers.allgather((purpose, value))
        for rank, (other, _) in enumerate(answers):
            if other != purpose:
                raise UsageError(
                    f"the ranks are out of step: rank {rank} is {other}, while rank {self.rank} is {purpose}"
                )
        return [value for _, value in answers]

    def device(self, name: str | None = None) -> str:
        """The device for this rank. For "opencl", the ranks on a machine take its GPUs in turn."""
        name = name or os.environ.get("GRAPHC_DEVICE") or "cpu"
        found = gpus() if name == "opencl" else []
        return found[self._local_rank % len(found)] if found else name

    def broadcast(self, model: Module) -> None:
        """Give every rank the weights, buffers and random state of rank 0."""
        leaves = [*model.named_parameters(), *model.named_buffers()]
        layout = [(name, leaf.shape, leaf.dtype.name) for name, leaf in leaves]
        answers = self._meet("broadcasting a model", (layout, keys.state))
        for rank, (other, _) in enumerate(answers):
            if other != answers[0][0]:
                odd = sorted({*other} ^ {*answers[0][0]})
                where = f"'{odd[0][0]}'" if odd else "the order of its weights"
                raise UsageError(
                    f"broadcast: the model of rank {rank} differs from that of rank 0 in {where}"
                )
        keys.state = answers[0][1]
        for _, leaf in leaves if self.size > 1 else ():
            values = leaf.numpy()
            self._peers.Bcast(values.reshape(-1).view(dtypes.uint8))
            leaf.set(values)

    def shard(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        """This rank's rows of a batch that all ranks hold. The shares differ by one row at most."""
        arrays, _ = equally_long(batch, "shard")
        return {name: np.array_split(array, self.size)[self.rank] for name, array in arrays.items()}


@cache
def init() -> World:
    """Join the job that `mpiexec` started. Without one, the world is this process, and needs no MPI.

    From here on, an error or an early exit in one rank ends them all.
    """
    return World()


class _Bucket:
    """Gradients side by side in one array, so that one message carries many."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        ends = np.cumsum([int(leaf.size) for leaf in inputs])
        self.values = np.empty(ends[-1], inputs[0].dtype)
        self.views = {
            str(leaf.name): part.reshape([int(size) for size in leaf.shape])
            for leaf, part in zip(inputs, np.split(self.values, ends[:-1]))
        }

    def fill(self, gradients: Mapping[str, Array], share: float) -> None:
        if not share:  # a mean over nothing may be NaN
            self.values.fill(0)
            return
        for name, view in self.views.items():
            np.multiply(gradients[name], share, out=view, dtype=view.dtype)


def _buckets(inputs: Sequence[Tensor]) -> list[_Bucket]:
    groups: list[list[Tensor]] = []
    room = 0
    for leaf in sorted(inputs, key=lambda leaf: leaf.dtype.itemsize):
        if not groups or int(leaf.node.nbytes) > room or leaf.dtype != groups[-1][0].dtype:
            groups.append([])
            room = _BUCKET_BYTES
        groups[-1].append(leaf)
        room -= int(leaf.node.nbytes)
    return list(map(_Bucket, groups))


class DataParallel:
    """A training step that all ranks take together. Call it with this rank's inputs; it gives the whole loss.

    `loss` is a mean over `weight` terms, such as `labels.size`. Ranks count by it, so the step is that of one
    process on the whole batch, however that is split. `max_norm` clips the combined gradients.
    """

    def __init__(
        self,
        loss: Tensor,
        optimizer: Optimizer,
        *,
        weight: Operand,
        max_norm: float | None = None,
        device: str | None = None,
    ) -> None:
        self._world = world = init()
        parameters = trainable(optimizer.parameters(), "DataParallel")
        gradients, count = gradients_of(loss, parameters, "DataParallel"), as_weight(weight, "DataParallel")

        def compiled(outputs: object, applied: Sequence[Tensor] = ()) -> Program:
            if applied and max_norm is not None:
                applied = clip_by_global_norm(applied, max_norm)
            updates = optimizer.updates(grads=applied) if applied else None
            return Program(outputs, world.device(device), updates=updates, threads=world.threads)

        self._step: Callable[[Mapping[str, Any]], Any]
        if world.size == 1:
            self._step = compiled(loss, gradients)
            return
        combined = [
            creation.input(f"gradient {number}", parameter.shape, dtypes.working(parameter.dtype))
            for number, parameter in enumerate(parameters)
        ]
        self._local = compiled((loss, count, {str(leaf.name): g for leaf, g in zip(combined, gradients)}))
        self._apply, self._buckets = compiled((), combined), _buckets(combined)
        self._step = self._step_together
        layouts = world._meet("making a step", [(leaf.shape, leaf.dtype.name) for leaf in combined])
        if any(layout != layouts[0] for layout in layouts):
            raise UsageError("DataParallel: the ranks' optimizers do not train the same parameters")

    def __call__(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> float:
        return float(self._step({**(values or {}), **named}))

    def _run_locally(self, values: Mapping[str, Any]) -> tuple[Array, Array, Mapping[str, Array]]:
        """With a random sequence of this rank's own, so that no two ranks drop the same units."""
        with branch(self._world.rank):
            return self._local(values)  # type: ignore[no-any-return]

    def _step_together(self, values: Mapping[str, Any]) -> float:
        world = self._world
        report: tuple[float, float] | GraphcError
        try:
            loss, count, gradients = self._run_locally(values)
            report = float(loss), float(count)
        except GraphcError as error:
            report = error
        # A bad batch is raised on every rank, so that all can skip it, with their weights untouched.
        reports = world._meet("taking a step", report)
        for rank, found in enumerate(reports):
            if isinstance(found, GraphcError):
                raise type(found)(f"rank {rank}: {found}")
        total = sum(count for _, count in reports)
        requests = []
        for bucket in self._buckets:  # each travels while the next is filled
            bucket.fill(gradients, float(count) / total if total else 0)
            requests.append(world._peers.Iallreduce(_mpi().IN_PLACE, bucket.values))
        _mpi().Request.Waitall(requests)
        self._apply({name: view for bucket in self._buckets for name, view in bucket.views.items()})
        keys.draw()
        return sum(loss * (count / total) for loss, count in reports if count) if total else float("nan")
