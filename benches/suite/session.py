"""A run of some rows, from the machine's limits to the files that are written."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import exports
import harness
import machine

from graphc.backends.llvm.host import this_host
from suite import results
from suite.peers import LIBRARIES
from suite.race import Track
from suite.results import Record
from suite.rows import Row
from suite.work import Model

_BOUND_BY_MEMORY = 32  # operations for each byte; above this no machine waits for memory


def add_options(parser: argparse.ArgumentParser, warmups: int = 1) -> None:
    parser.add_argument("--warmups", type=harness.positive, default=warmups, help="untimed calls of each")
    parser.add_argument("--limit", type=harness.positive, default=300, help="seconds to compile, or to call")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder for the results")


def _limits(rows: Sequence[Row], options: argparse.Namespace) -> Record:
    """Those that these rows need, in operations or bytes a second."""
    works, found = [row.work for row in rows if options.device == "cpu"], {}
    brief = {"tries": 1} if options.quick else {}
    if any(work.flops for work in works):
        found["multiply-add"] = machine.multiply_add_peak(options.threads, **brief)
    if any(work.flops < _BOUND_BY_MEMORY * (work.bytes_read + work.bytes_written) for work in works):
        brief |= {"size": 2**20} if options.quick else {}
        found["read"] = machine.read_bandwidth(options.threads, **brief)
        found["copy"] = machine.copy_bandwidth(options.threads, **brief)
    return found


def _versions(libraries: Sequence[str]) -> Record:
    found = {}
    for package in (LIBRARIES[library].package for library in libraries):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def measure(rows: Sequence[Row], options: argparse.Namespace) -> Iterator[Record]:
    """Print each row as it ends, and give the run so far."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, which ends the contenders too
    if hasattr(os, "sched_setaffinity"):  # for libraries that take every core that they are allowed
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    for name in {row.work.name for row in rows if type(row.work) is Model}:
        # A first export would leave PyTorch in a contender's process. If it fails, the contenders say why.
        subprocess.run([sys.executable, exports.__file__, name], capture_output=True)
    run = {
        "hardware": harness.hardware(options) + "; tiny sizes" * options.quick,
        "device": options.device,
        "dot products": [dots.instruction for dots in this_host().dots],
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": _versions(["graphc", *options.peers]),
        "limits": _limits(rows, options),
        "rows": [],
    }
    print(", ".join(f"{name} {version}" for name, version in run["versions"].items()))
    with harness.progress() as bar:
        task = bar.add_task("", total=len(rows))

        def say(doing: str) -> None:
            done = len(run["rows"])
            bar.update(task, description=f"{rows[done].name}: {doing}", completed=done, refresh=True)

        with closing(Track(options, say)) as track:
            measured, limits = [], run["limits"]
            for row in rows:
                measured.append((row, track.measure(row)))
                if "multiply-add" in limits:  # the machine may have been busy when the run began
                    again = machine.multiply_add_peak(options.threads, tries=1 if options.quick else 3)
                    limits["multiply-add"] = max(limits["multiply-add"], again)
                run["rows"] = [results.row_record(*each, limits) for each in measured]
                harness.console.print(results.row_table(run["rows"][-1]))
                yield run
    for name, rate in limits.items():
        print(f"limit, {name}: {rate / 1e9:.1f} {'GFLOP/s' if name == 'multiply-add' else 'GB/s'}")


def end(runs: list[Record]) -> None:
    """A missed target is a result, but graphc without a right output is an error."""
    broken = [
        f"{row['name']} ({entry['status']}: {entry['reason']})"
        for run in runs
        for row in run["rows"]
        for entry in row["entries"]
        if entry["library"] == "graphc" and not entry["seconds"]
    ]
    if broken:
        raise SystemExit(f"error: graphc has no result on {', '.join(broken)}")
