"""Whole models on an NVIDIA GPU, against torch.compile replayed as a CUDA graph.

Calls take and give host arrays, but for the chain's. Each side has its own processes. They all compile at
once, and are then timed in turn while the others are stopped. A ratio is the peer's median over graphc's.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import harness
from gpu.rows import ROWS, Row
from suite.process import NoResult, Process

OURS = "graphc"
SIDES = (OURS, "torch.compile", "torch")
_CACHES = ("GRAPHC_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR")  # the drivers keep their own
_SHOWN_OF_A_FAILURE = 2500  # characters


def _say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # one write, since threads share the output


def _figure(row: Row, seconds: float) -> str:
    return f"{row.decoded / seconds:.0f} tokens/s" if row.decoded else f"{seconds * 1e3:.3f} ms"


class Session:
    def __init__(self, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self._options, self._cleanup = options, cleanup
        self._caches = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self._ready: dict[tuple[str, str], Process] = {}  # by row and side
        self._outputs: dict[tuple[str, str], Any] = {}
        self.results: list[str] = []
        self.compile_times: list[str] = []
        self.failures: list[str] = []

    def _process(self, side: str, name: str) -> Process:
        # Several peers compile at once, and each would start a compiler for every core.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(min(self._options.threads, 4))}
        if side == OURS and self._options.compile_times:
            environment = {cache: str(self._caches / f"{name}-{cache}") for cache in _CACHES}
        process = Process(side, self._options, environment, worker="gpu.worker", name=f"{side}-{name}")
        return self._cleanup.enter_context(closing(process))

    def _ask(self, process: Process, request: str, row: Row, side: str) -> Any:
        try:
            return process.ask(request, row)
        except NoResult as failure:
            self._ready.pop((row.name, side), None)
            self.failures.append(f"{row.name} ({side}, {request})")
            log = "" if process.is_started else process.log.read_text(errors="replace")
            _say(f"FAILED {self.failures[-1]}:\n" + f"{log}{failure.reason}"[-_SHOWN_OF_A_FAILURE:])
            raise

    def _compile(self, row: Row, kind: str) -> Process:
        process = self._process(OURS, row.model)
        compiling, calling = self._ask(process, "compile", row, OURS)
        line = f"{row.model:18} {kind} {compiling:.2f} s, and {calling:.2f} s for the first call"
        self.compile_times.append(line)
        _say(line)
        return process

    def prepare(self, side: str, rows: list[Row]) -> None:
        """One process for `rows`."""
        begin, kind = time.perf_counter(), "first compile" if self._options.compile_times else "compile"
        try:
            process = self._compile(rows[0], kind) if side == OURS else self._process(side, rows[0].name)
        except NoResult:
            return
        for row in rows:
            with suppress(NoResult):
                self._outputs[row.name, side] = self._ask(process, "prepare", row, side)
                self._ready[row.name, side] = process
                _say(f"{row.name:18} {side} is ready after {time.perf_counter() - begin:.0f} s")

    def compile_again(self, row: Row) -> None:
        with suppress(NoResult):
            if (row.name, OURS) in self._outputs:
                self._compile(row, "cached compile").close()

    def _medians(self, entries: list[tuple[Row, str]]) -> dict[tuple[Row, str], float]:
        samples: dict[tuple[Row, str], list[float]] = {entry: [] for entry in entries}
        for _ in range(self._options.rounds):
            for row, side in entries:
                with suppress(NoResult):
                    if process := self._ready.get((row.name, side)):
                        samples[row, side] += self._ask(process, "turn", row, side)
        return {entry: statistics.median(seconds) for entry, seconds in samples.items() if seconds}

    def _checked(self, row: Row, other: Row, side: str) -> str:
        error = row.check.error(self._outputs[other.name, side], self._outputs[row.name, OURS])
        if error <= row.check.limit:
            return f"{row.check.name} {error:.2g}"
        self.failures.append(f"{row.name} (differs from {side})")
        return f"OUTPUTS DIFFER: {row.check.name} {error:.2g}, and {row.check.limit:.2g} is allowed"

    def race(self, row: Row, baseline: Row | None) -> None:
        entries = [(row, OURS), (baseline, OURS)] if baseline else [(row, side) for side in SIDES]
        medians = self._medians(entries)
        ours = medians.pop((row, OURS), None)
        parts = [f"{OURS} {_figure(row, ours)}"] if ours else []
        for (other, side), seconds in medians.items():
            parts.append(f"{other.name if baseline else side} {_figure(other, seconds)}")
            if ours:
                parts[-1] += f", ratio {seconds / ours:.2f} (goal {row.goal:g}), "
                parts[-1] += self._checked(row, other, side)
        if ours and not medians:
            parts.append("not checked")
        with suppress(NoResult):
            if process := self._ready.get((row.name, OURS)):
                if cost := self._ask(process, "new_size_cost", row, OURS):
                    parts.append(f"a new size costs {cost:.2f}x")
                if self._options.profile:
                    _say(f"{row.name}:\n{self._ask(process, 'profile', row, OURS)}")
        self.results.append(f"{row.name:18} {'; '.join(parts) or 'no result'}")
        _say(self.results[-1])


def _chosen(options: argparse.Namespace) -> dict[str, Row]:
    """A name's beginning picks all the rows that have it, and a row brings its baseline."""
    names = set()
    for wanted in options.rows or ROWS:
        found = [wanted] if wanted in ROWS else [name for name in ROWS if name.startswith(wanted)]
        if not found:
            sys.exit(f"error: there is no row {wanted!r}; the rows are {', '.join(ROWS)}")
        names |= {*found, *(ROWS[name].baseline for name in found)}
    return {name: row.tiny() if options.tiny else row for name, row in ROWS.items() if name in names}


def bench(options: argparse.Namespace) -> None:
    rows, models = _chosen(options), {}
    for row in rows.values() if OURS in options.sides else ():
        models.setdefault(row.model, []).append(row)
    peers = [side for side in SIDES[1:] if side in options.sides]
    jobs = [(side, [row]) for side in peers for row in rows.values() if not row.baseline]
    jobs += [(OURS, group) for group in models.values()]
    with ThreadPoolExecutor(options.jobs or options.threads) as pool, ExitStack() as cleanup:
        session = Session(options, cleanup)
        list(pool.map(lambda job: session.prepare(*job), jobs))
        for row in rows.values():
            session.race(row, rows.get(row.baseline))
        if options.compile_times:
            list(pool.map(session.compile_again, [group[0] for group in models.values()]))
    _say("\n".join(["\nSummary", *sorted(session.compile_times), *session.results]))
    if session.failures:
        sys.exit(f"error: failed: {', '.join(session.failures)}")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(device="opencl")
    add = parser.add_argument
    add("rows", nargs="*", help=f"names or their beginnings; all of {', '.join(ROWS)} if none is given")
    add("--sides", nargs="+", choices=SIDES, default=SIDES[:2], help="torch is eager, and also replayed")
    add("--autotune", action="store_true", help="let the peer search for kernels, which takes minutes")
    add("--profile", action="store_true", help="time each of graphc's kernels too")
    add("--rounds", type=harness.positive, default=5, help="turns of each side")
    add("--jobs", type=harness.positive, help="processes that compile at once; 1 gives clean compile times")
    add("--limit", type=harness.positive, default=240, help="seconds that any one step may take")
    add("--tiny", action="store_true", help="small models, to see that everything runs; it needs no GPU")
    add("--output", type=Path, default=Path("build/bench-gpu"), help="the folder for the processes' logs")
    add(
        "--compile-times",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="start graphc from an empty cache, and at the end once more from the filled one",
    )
    harness.start(bench, parser, peers_here=False)
