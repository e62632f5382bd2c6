"""What the benchmarks share: options, a fair process, interleaved timing, checked outputs and one table."""

from __future__ import annotations

import argparse
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import graphc as gc
from graphc.backends import describe_devices, open_device
from graphc.backends.llvm.host import this_host

# Some hosts set these for old OpenBLAS builds, and they halve a current NumPy's speed.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_PAUSE = 0.25  # seconds for the last contender's threads to stop spinning
_GPU_PAUSE = 0.05  # for its clock to recover from the last contender's load
_SHORTEST_TURN = 0.1  # seconds; a quicker call is repeated, since its first after the pause wakes threads

console = Console()


@dataclass(frozen=True)
class Contender:
    """`run` is timed, and must wait for its work. `read` turns its result into an array, untimed.

    `facts` says what else is worth knowing, after the timing.
    """

    run: Callable[[], object]
    read: Callable[..., object] = lambda result: result
    facts: Callable[[], Mapping[str, object]] = dict


@dataclass(frozen=True)
class Times:
    best: float
    median: float


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    made.add_argument("--device", default="cpu", help="one of `graphc devices`")
    made.add_argument("--threads", type=positive, default=cores, help="for every contender on the CPU")
    return made


def add_counts(options: argparse.ArgumentParser, warmups: int, runs: int) -> None:
    options.add_argument("--warmups", type=positive, default=warmups, help="untimed calls of each contender")
    options.add_argument("--runs", type=positive, default=runs, help="timed rounds")


def _processor() -> str:
    if sys.platform != "linux":
        return platform.processor()
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def hardware(options: argparse.Namespace) -> str:
    host = f"{_processor()} ({this_host().cpu}), {options.threads} thread{'s' * (options.threads > 1)}"
    if options.device == "cpu":
        return host
    name = open_device(options.device).name
    device = next(device for device in describe_devices() if device.name == name)
    return f"{host}; graphc on {device.description}" + (f", {device.tier} tier" if device.tier else "")


def _blas_threads(count: int) -> AbstractContextManager[object]:
    from threadpoolctl import threadpool_limits

    return threadpool_limits(count)


def start(
    bench: Callable[[argparse.Namespace], None], options: argparse.ArgumentParser, peers_here: bool = True
) -> None:
    """Run `bench` with the command line's options, in a process that slows no peer."""
    chosen = options.parse_args()
    if os.environ.keys() & _HANDICAPS:  # OpenBLAS read them when NumPy was imported
        fair = {name: value for name, value in os.environ.items() if name not in _HANDICAPS}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], fair)
    try:
        console.print(hardware(chosen), style="bold", markup=False, highlight=False)
        with _blas_threads(chosen.threads) if peers_here else nullcontext():
            bench(chosen)
    except gc.GraphcError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is missing; install the peers with: pip install -e '.[bench]'")
    except KeyboardInterrupt:
        sys.exit(130)


def progress() -> Progress:
    """Redrawn by hand, between turns: a drawing thread would take time from the contenders."""
    return Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)


def is_telling(output: object) -> bool:
    """Agreement on NaN, or on nothing but zeros, shows no work done."""
    values = np.asarray(output, np.float32)
    return bool(values.any() and not np.isnan(values).any())


def check(outputs: Mapping[str, object], tolerance: float) -> None:
    """End the benchmark unless every output is the first, within an NMSE of `tolerance`."""
    (first, expected), *others = outputs.items()
    if not is_telling(expected):
        sys.exit(f"error: the output of {first} has NaN, or only zeros")
    for name, found in others:
        error = gc.testing.nmse(expected, found)
        if not error <= tolerance:
            sys.exit(f"error: {name} differs from {first}: NMSE {error:.1e}, and {tolerance:.0e} is allowed")


def _seconds(run: Callable[[], object]) -> float:
    begin = time.perf_counter()
    run()
    return time.perf_counter() - begin


def pause_on(device: str) -> float:
    return _PAUSE if device == "cpu" else _GPU_PAUSE


def turn(run: Callable[[], object], pause: float) -> float:
    """The seconds that one call takes."""
    time.sleep(pause)
    end = time.perf_counter() + _SHORTEST_TURN
    calls = [_seconds(run)]
    while time.perf_counter() < end:
        calls.append(_seconds(run))
    return statistics.median_low(calls)


def race(
    title: str, contenders: Mapping[str, Contender], options: argparse.Namespace, tolerance: float
) -> dict[str, Times]:
    """Check that the contenders agree, warm them up, then time them in turn, round after round."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with progress() as bar:
        task = bar.add_task(title, total=len(contenders) * (options.warmups + options.runs))
        outputs = {}
        for name, contender in contenders.items():
            for _ in range(options.warmups):
                bar.update(task, description=f"{title}: warming up {name}", refresh=True)
                result = contender.run()
                bar.advance(task)
            outputs[name] = contender.read(result)
        check(outputs, tolerance)
        for _ in range(options.runs):
            for name, contender in contenders.items():
                bar.update(task, description=f"{title}: timing {name}", refresh=True)
                samples[name].append(turn(contender.run, pause_on(options.device)))
                bar.advance(task)
    return {name: Times(min(seconds), statistics.median(seconds)) for name, seconds in samples.items()}


def table(title: str, first: str, *figures: str) -> Table:
    return Table(first, *(Column(heading, justify="right") for heading in figures), title=title)


class Scoreboard:
    """Races as one table. A contender whose name does not start with "graphc" is a peer."""

    def __init__(self, title: str, unit: str) -> None:
        self._table = table(title, "", "best ms", "median ms", unit, "speed")
        self._has_peers = False

    def add(self, case: str, times: Mapping[str, Times], work: float) -> None:
        """`work`, over the median in seconds, is the rate in the table's unit."""
        peers = [found.median for name, found in times.items() if not name.startswith("graphc")]
        self._has_peers |= bool(peers)
        baseline = min(peers, default=next(iter(times.values())).median)
        if case:
            self._table.add_row(case, style="bold")
        for name, found in times.items():
            figures = f"{found.best * 1e3:.3f}", f"{found.median * 1e3:.3f}", f"{work / found.median:,.1f}"
            self._table.add_row(name, *figures, f"{baseline / found.median:.2f}x")
        self._table.add_section()

    def show(self) -> None:
        baseline = "the fastest peer" if self._has_peers else "the first row"
        self._table.caption = f"speed: against {baseline}, by medians; higher is better"
        console.print(self._table)
