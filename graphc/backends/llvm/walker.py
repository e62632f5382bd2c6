"""The walker: the native function that runs a launch table, so that a whole run is one call from Python."""

from __future__ import annotations

from graphc.backends.llvm.abi import (
    ARENA,
    CHECKS,
    END_LAUNCH,
    FIRST_CHECK,
    LOOP,
    NEXT_LAUNCH,
    Header,
    Loop,
    Move,
    Row,
    load_record,
    row_offset,
    store_record,
)
from graphc.backends.llvm.host import Host
from graphc.backends.llvm.stealing import Job, SharedState, run_task
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes
from graphc.ir.dtypes import int64
from graphc.ir.graph import NO_FAULT
from graphc.system.native import CLOCK

_TIME_SLICE = 100_000_000  # nanoseconds, after which Python gets a chance to handle signals


class _Walker:
    def __init__(self, host: Host) -> None:
        self.k = k = Builder("walk")
        self.table, self.bases = k.parameter(int64, pointer=True), k.parameter(int64, pointer=True)
        self._time = k.pure("stack", dtype=int64, lanes=1, pointer=True, count=len(CLOCK.nanoseconds))
        self.header = header = load_record(Header, self.table)
        self.checks = k.advance(self.bases, FIRST_CHECK)
        k.store(self.bases, CHECKS, k.address_of(self.checks))
        self.job = Job(
            k.address_of(self.bases), k.load(self.bases, ARENA), header.scratch_bytes, header.threads
        )
        self.pool = SharedState(k.as_pointer(header.pool, int64), host)
        self.owns_pool = self.pool.try_to_own(self.job)  # a run that finds it taken works alone

    def _now(self) -> Value:
        k, arguments = self.k, (self.k.constant(number, dtypes.int32) for number in CLOCK.arguments)
        k.statement("command", *arguments, self._time, name=CLOCK.function)
        return sum((k.load(self._time, at) * unit for at, unit in enumerate(CLOCK.nanoseconds)), k.index(0))

    def _may_run(self, launch: Value) -> Value:
        """State is not written after a check has failed."""
        k = self.k
        is_clean = k.variable(k.constant(True, dtypes.bool_))
        with k.when(launch.equals(self.header.first_write)), k.loop(0, self.header.checks) as check:
            is_clean.set(is_clean.get() & k.load(self.checks, check).equals(NO_FAULT))
        return is_clean.get()

    def _step(self, launch: Value) -> Value:
        """Run one row of the table, and give the number of the row that comes next."""
        k = self.k
        row = k.advance(self.table, row_offset(launch))
        tasks = load_record(Row, row).tasks
        is_shared = self.owns_pool & (tasks > 1)
        with k.when(is_shared):
            self.pool.run_launch(row, tasks, self.job.threads)
        with k.when(~is_shared), k.loop(0, tasks) as task:
            run_task(row, self.job, 0, task, task - 1)
        return launch + 1

    def _end_round(self) -> Value:
        """Point the bases at the next round's buffers. It gives whether there is such a round."""
        k, bases = self.k, self.bases
        record = k.as_pointer(k.load(bases, LOOP), int64)
        loop = load_record(Loop, record)
        with k.loop(0, loop.moves) as number:
            move = load_record(Move, k.advance(record, number * len(Move._fields) + len(Loop._fields)))
            k.store(bases, move.target, (k.load(bases, move.source) + move.step) ^ move.toggle)
        store_record(record, loop._replace(rounds=loop.rounds - 1))
        goes_on = k.variable(loop.rounds > 1)
        with k.when(goes_on.get() & (loop.condition > 0)):
            goes_on.set(~k.load(k.as_pointer(k.load(bases, loop.condition), dtypes.uint8), 0).equals(0))
        return goes_on.get()

    def walk(self) -> Function:
        k, deadline, end = self.k, self._now() + _TIME_SLICE, self.k.load(self.bases, END_LAUNCH)
        launch = k.variable(k.load(self.bases, NEXT_LAUNCH))
        is_paused = k.variable(k.constant(False, dtypes.bool_))
        with k.repeat(launch.get() < end) as going:
            going.set(False)
            with k.when(self._may_run(launch.get())):
                launch.set(self._step(launch.get()))
                with k.when(launch.get().equals(end) & ~k.load(self.bases, LOOP).equals(0)):
                    launch.set(k.select(self._end_round(), k.index(0), end))
                with k.when((launch.get() < end) & (launch.get() <= self.header.first_write)):
                    is_paused.set(self._now() > deadline)
                going.set((launch.get() < end) & ~is_paused.get())
        k.store(self.bases, NEXT_LAUNCH, launch.get())
        with k.when(self.owns_pool):
            self.pool.disown()
        k.statement("return", k.convert(is_paused.get(), int64))
        return k.function


def walker(host: Host) -> Function:
    """`walk(table, bases)`. It returns 0 at the end or after a failed check, and 1 if it has paused.

    The next call then goes on from there. It never pauses once state has been written.
    """
    return _Walker(host).walk()
