"""Measuring a row: prepare each contender, check that their outputs agree, then time them in turn."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import harness
import numpy as np

import graphc as gc
from suite.peers import PEERS
from suite.process import NoResult, Process
from suite.rows import BLAS, NARROW_FORMS, TEAMS, Row

_FAR_BEHIND = 2  # times the fastest peer's time
_BEHIND_ITSELF = 1.25  # times that of the same library's best form
_COLD_STARTS = 3
_CACHES = ("GRAPHC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "POCL_CACHE_DIR")


@dataclass
class Entry:
    """One form of one library on one row.

    Its status is "ok" or "slow" (timed for a round or two) if it has a time. Otherwise it is "missing",
    "unsupported", "failed", "out of time", "wrong" or "left out", and `reason` says more.
    """

    library: str
    form: str = ""
    status: str = "ok"
    reason: str = ""
    seconds: list[float] = field(default_factory=list)  # of a call, in each round
    nmse: float | None = None  # against the others; None if there was nothing to check it against
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.library}, {self.form}" if self.form else self.library

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def retire(self, status: str, reason: str) -> None:
        self.status, self.reason, self.seconds = status, reason, []


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    try:
        yield
    except NoResult as failure:
        entry.retire(failure.status, failure.reason)


def check(outputs: list[tuple[Entry, Any]], tolerance: float) -> None:
    """The output that most libraries agree with is right. In a tie, graphc's is not."""
    for entry, found in outputs:
        if not harness.is_telling(found):
            entry.retire("wrong", "its output has NaN, or only zeros")
    outputs = [(entry, found) for entry, found in outputs if entry.status != "wrong"]
    if len(outputs) < 2:
        return

    def support(candidate: tuple[Entry, Any]) -> tuple[int, bool]:
        agreeing = (entry for entry, other in outputs if gc.testing.nmse(candidate[1], other) <= tolerance)
        return len({entry.library for entry in agreeing}), candidate[0].library != "graphc"

    reference, expected = max(outputs, key=support)
    for entry, found in outputs:
        allowed = (
            gc.testing.tolerance("bfloat16", whole_model=True) if entry.form in NARROW_FORMS else tolerance
        )
        error = gc.testing.nmse(expected, found)
        if error <= allowed:
            entry.nmse = error
        else:
            entry.retire("wrong", f"NMSE {error:.1e} against {reference.name}; {allowed:.0e} is allowed")


class Track:
    """The libraries' processes, which are kept from row to row."""

    def __init__(self, options: Namespace, say: Callable[[str], None] = lambda doing: None) -> None:
        self._options, self._say = options, say
        self._processes: dict[str, Process] = {}
        self._finished: dict[str, list[Entry]] = {}

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _ask(self, library: str, *request: Any) -> Any:
        if library not in self._processes:
            self._processes[library] = Process(library, self._options)
        return self._processes[library].ask(*request)

    def measure(self, row: Row) -> list[Entry]:
        libraries = ["graphc", *(peer for peer in row.peers if peer in (*self._options.peers, "loop"))]
        entries = self._starts(row, libraries) if row.times_start else self._calls(row, libraries)
        self._finished[row.name] = entries
        return entries

    def _why_left_out(self, row: Row, entry: Entry) -> str | None:
        earlier = [other for other in self._finished.get(row.qualifier or "", ()) if other.library in PEERS]
        times = {other.name: other.median for other in earlier if other.seconds}
        own = [other for other in earlier if other.library == entry.library]
        # Where the smaller row had other forms, the library's best one speaks for it.
        alike = [other for other in own if other.form == entry.form] or own
        if not (times and own):
            return None
        if all(other.status in ("out of time", "left out") for other in alike):
            return alike[0].reason if alike[0].status == "left out" else f"out of time on {row.qualifier}"
        lag = min((times[other.name] for other in alike if other.seconds), default=0) / min(times.values())
        if lag > row.margin and not _is_named(row, entry):
            return f"{lag:.2f} times the fastest peer's time on {row.qualifier}"
        return None

    def _entries(self, row: Row, library: str) -> list[Entry]:
        whole = Entry(library)
        if reason := self._why_left_out(row, Entry(library, form="any")):
            whole.retire("left out", reason)
            return [whole]
        with _noting_failure(whole):
            self._say(f"loading {library}")
            forms = self._ask(library, "forms", row.work)
            return [Entry(library, form) for form in (row.forms if library == "graphc" else forms)]
        return [whole]

    def _calls(self, row: Row, libraries: list[str]) -> list[Entry]:
        entries = [entry for library in libraries for entry in self._entries(row, library)]
        outputs = []
        for entry in _running(entries):
            if reason := self._why_left_out(row, entry):
                entry.retire("left out", reason)
                continue
            with _noting_failure(entry):
                self._say(f"preparing {entry.name}")
                prepared = self._ask(entry.library, "prepare", row.work, entry.form)
                entry.facts["seconds to a result"] = prepared.to_result
                if prepared.digest is not None:
                    outputs.append((entry, prepared.digest))
        check(outputs, row.work.tolerance)
        self._rounds(row, entries)
        for entry in _running(entries):
            self._finish(row, entry)
        for process in self._processes.values():
            if process.is_started:
                with suppress(NoResult):
                    process.ask("clear", row.work)
        return entries

    def _finish(self, row: Row, entry: Entry) -> None:
        try:
            entry.facts |= self._ask(entry.library, "finish", row.work, entry.form)
        except NoResult as failure:
            entry.facts["after the timing, it"] = f"{failure.status}: {failure.reason}"

    def _rounds(self, row: Row, entries: list[Entry]) -> None:
        end, done = time.monotonic() + self._options.seconds, 0
        while (running := _running(entries)) and (
            done < (self._options.rounds or row.rounds)
            or (not self._options.rounds and time.monotonic() < end)
        ):
            for entry in running[:: -1 if done % 2 else 1]:  # so that a drift in speed favours nobody
                with _noting_failure(entry):
                    self._say(f"round {done + 1}: {entry.name}")
                    entry.seconds.append(self._ask(entry.library, "turn", row.work, entry.form))
            done += 1
            for entry in _far_behind(row, _running(entries)):
                entry.status = "slow"
                self._finish(row, entry)

    def _starts(self, row: Row, libraries: list[str]) -> list[Entry]:
        """A time here is that from weights in memory to a first result, less that of a later call."""
        entries = [Entry(library, "cold") for library in libraries]
        entries.insert(1, Entry("graphc", "cached"))
        outputs = {}
        for attempt in range(self._options.rounds or _COLD_STARTS):
            with tempfile.TemporaryDirectory() as folder:
                caches = {name: os.path.join(folder, name.lower()) for name in _CACHES}
                for entry in _running(entries[:2] if attempt else entries):
                    self._say(f"starting {entry.name}")
                    with (
                        _noting_failure(entry),
                        closing(Process(entry.library, self._options, caches)) as new,
                    ):
                        form = new.ask("forms", row.work)[0]
                        _free_some_pages()
                        prepared = new.ask("prepare", row.work, form)
                        call = min(new.ask("turn", row.work, form) for _ in range(2))
                        entry.seconds.append(max(prepared.to_result - call, prepared.to_program))
                        entry.facts = new.ask("finish", row.work, form) | {
                            "seconds to a program": prepared.to_program,
                            "seconds to a result": prepared.to_result,
                            "seconds of a later call": call,
                        }
                        outputs[entry.name] = entry, prepared.digest
        check(list(outputs.values()), row.work.tolerance)
        if entries[1].facts.get("compilations"):
            entries[1].retire("failed", "it compiled, though the cache was full")
        return entries


def _free_some_pages() -> None:
    """A virtual machine may have to ask its host for pages that have long been free, which takes five times
    as long. Without this, a start that follows another would have the quick ones, and the first would not."""
    np.ones(2**30, np.uint8)


def _running(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.status == "ok"]


def _is_named(row: Row, entry: Entry) -> bool:
    """Whether a target needs this library's time, whoever is the fastest."""
    names = {name for target in row.targets for name in target.slow}
    return entry.library in names or (BLAS in names and entry.library in TEAMS[BLAS])


def _far_behind(row: Row, running: list[Entry]) -> list[Entry]:
    """A short turn may be unlucky, so it takes two to fall behind."""
    peers = [entry for entry in running if entry.library in PEERS]

    def lag(entry: Entry, others: list[Entry]) -> float:
        return min(entry.seconds) / min(min(other.seconds) for other in others)

    def is_behind(entry: Entry) -> bool:
        twice = len(entry.seconds) > 1
        if (
            twice
            and lag(entry, [other for other in peers if other.library == entry.library]) > _BEHIND_ITSELF
        ):
            return True
        return (
            (twice or entry.seconds[0] > 1) and lag(entry, peers) > _FAR_BEHIND and not _is_named(row, entry)
        )

    return list(filter(is_behind, peers))
