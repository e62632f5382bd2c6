"""How threads share one launch's tasks, by work stealing. This writes the native code on both sides.

Each thread's queue gets a range of the tasks. The thread takes them from the front, and then steals from the
back of other queues. So it seldom waits for another's cache, and mostly reads rows that it wrote itself.

Whoever narrows a range has taken a task, and only then reads the launch and the `Job`. Neither can change
until that task has been counted as done.
"""

from __future__ import annotations

from typing import NamedTuple

from graphc.backends.llvm.abi import Row, load_record, store_record
from graphc.backends.llvm.host import Host
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Operand, Value
from graphc.ir import dtypes
from graphc.ir.dtypes import int64
from graphc.system import native

MOST_THREADS = 512
# The pool's state is in cells, far enough apart that no two share a cache line or a prefetch.
CELL_BYTES = 128
(
    _DONE,  # how many of the launch's tasks the workers have finished
    _JOB,
    _OWNED,  # 1 while a run has the pool
    _FIRST_QUEUE,  # a queue is its range of tasks, as `end << 32 | next`, and the address of the launch's row
) = range(4)
STATE_BYTES = CELL_BYTES * (_FIRST_QUEUE + MOST_THREADS)
_LOW_HALF = 2**32 - 1
_MOST_VICTIMS = 16  # that a worker steals from; the thread that owns the pool tries them all
_SPINS_BEFORE_YIELDING, _SPINS_BETWEEN_YIELDS = 2048, 256  # the first is some 50 microseconds
# About half a millisecond: longer than Python takes between two runs in a loop.
_SPINS_BEFORE_SLEEP = 20_000


class Job(NamedTuple):
    """What all launches of a run share."""

    bases: Value  # an address
    scratch: Value  # the address of thread 0's
    scratch_bytes: Value
    threads: Value


def run_task(row: Value, job: Job, thread: Operand, task: Value, previous: Value) -> None:
    """Call the kernel of the launch whose row is at that pointer."""
    k, launch = row.builder, load_record(Row, row)
    bases, scratch = (k.as_pointer(at, int64) for at in (job.bases, job.scratch + job.scratch_bytes * thread))
    arguments = k.advance(row, launch.arguments), bases, task, scratch, previous
    k.statement("invoke_address", k.as_pointer(launch.kernel, int64), *arguments)


class SharedState:
    """The pool, as generated code sees it."""

    def __init__(self, pointer: Value, host: Host) -> None:
        self.k, self._pointer, self._host = pointer.builder, pointer, host

    def try_to_own(self, job: Job) -> Value:
        """False if another run has the pool, or if the job is for one thread."""
        k = self.k
        owns = k.variable(k.constant(False, dtypes.bool_))
        with k.when(job.threads > 1):
            owns.set(self._compare_exchange(_OWNED, k.index(0), k.index(1), "acquire"))
        with k.when(owns.get()):
            store_record(self._cell(_JOB), job)
        return owns.get()

    def disown(self) -> None:
        self._store(_OWNED, 0, "release")

    def run_launch(self, row: Value, tasks: Value, threads: Value) -> None:
        """For the owner, which is thread 0: fill the queues, take part, and wait until all tasks are done."""
        k = self.k
        self._store(_DONE, 0, "monotonic")
        with k.loop(0, threads) as thread:
            first, end = ((at * tasks + threads - 1) // threads for at in (thread, thread + 1))
            k.store(self._cell(_FIRST_QUEUE + thread), 1, k.address_of(row))
            self._store(_FIRST_QUEUE + thread, end << 32 | first, "release")
        left = tasks - self._drain(0, 0, from_back=False) - self._steal(0, threads, threads - 1)
        spins = k.variable(k.index(0))
        with k.repeat(self._load(_DONE, "acquire").differs(left)) as waiting:
            self._spin(spins.get())
            spins.set(spins.get() + 1)
            waiting.set(self._load(_DONE, "acquire").differs(left))

    def work(self, thread: Value) -> None:
        """For a worker: run what comes into its queue, until it has long been idle and no run is going on."""
        k = self.k
        spins = k.variable(k.index(0))
        with k.repeat(k.constant(True, dtypes.bool_)) as awake:
            own = self._drain(thread, thread, from_back=False)
            with k.when(own > 0):
                threads = load_record(Job, self._cell(_JOB)).threads
                stolen = self._steal(thread, threads, k.minimum(threads - 1, _MOST_VICTIMS))
                k.statement("atomic_add", self._cell(_DONE), own + stolen, ordering="release")
                spins.set(0)
            with k.when(own.equals(0)):
                self._spin(spins.get())
                awake.set(self._load(_OWNED, "monotonic").differs(0) | (spins.get() < _SPINS_BEFORE_SLEEP))
                spins.set(spins.get() + 1)

    def _drain(self, victim: Operand, thread: Operand, from_back: bool) -> Value:
        """Run tasks from the victim's queue until it is empty. It gives how many that was."""
        k, queue = self.k, _FIRST_QUEUE + victim
        count, previous = k.variable(k.index(0)), k.variable(k.index(-1))
        with k.repeat(k.constant(True, dtypes.bool_)) as has_tasks:
            tasks = self._load(queue, "monotonic")
            first, end = tasks & _LOW_HALF, tasks >> 32 & _LOW_HALF
            task, narrowed = (end - 1, tasks - (1 << 32)) if from_back else (first, tasks + 1)
            has_tasks.set(first < end)
            with k.when(first < end), k.when(self._compare_exchange(queue, tasks, narrowed, "acq_rel")):
                row = k.as_pointer(k.load(self._cell(queue), 1), int64)
                run_task(row, load_record(Job, self._cell(_JOB)), thread, task, previous.get())
                count.set(count.get() + 1)
                previous.set(task)
        return count.get()

    def _steal(self, thread: Operand, threads: Value, victims: Value) -> Value:
        """Drain the queues of so many of the following threads. It gives how many tasks they had."""
        count = self.k.variable(self.k.index(0))
        with self.k.loop(1, victims + 1) as distance:
            count.set(count.get() + self._drain((distance + thread) % threads, thread, from_back=True))
        return count.get()

    def _spin(self, spins: Value) -> None:
        """Wait a moment. A long wait gives the core up now and then, in case the awaited thread needs it."""
        k = self.k
        if self._host.is_x86:
            k.statement("command", name="llvm.x86.sse2.pause")
        else:
            k.statement("command", k.constant(1, dtypes.int32), name="llvm.aarch64.hint")  # YIELD
        with k.when((spins >= _SPINS_BEFORE_YIELDING) & (spins % _SPINS_BETWEEN_YIELDS).equals(0)):
            k.statement("command", name=native.YIELD)

    def _cell(self, number: Operand) -> Value:
        return self.k.advance(self._pointer, number * (CELL_BYTES // int64.itemsize))

    # Atomic accesses to a cell's first word.

    def _load(self, cell: Operand, ordering: str) -> Value:
        return self.k.effect("atomic_load", self._cell(cell), like=self._pointer, ordering=ordering)

    def _store(self, cell: Operand, value: Operand, ordering: str) -> None:
        self.k.statement("atomic_store", self._cell(cell), self.k.index(value), ordering=ordering)

    def _compare_exchange(self, cell: Operand, old: Value, new: Value, ordering: str) -> Value:
        flag = self.k.constant(False, dtypes.bool_)
        return self.k.effect("compare_exchange", self._cell(cell), old, new, like=flag, ordering=ordering)


def worker(host: Host) -> Function:
    """`work(pool, thread)`: a worker's life between two sleeps."""
    k = Builder("work")
    SharedState(k.parameter(int64, pointer=True), host).work(k.parameter(int64))
    return k.function
