"""Time a model. An ONNX file is also checked and timed against onnxruntime."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

from graphc.cli.call import call_for
from graphc.cli.options import add_checks, add_model, add_report, positive
from graphc.cli.peer import second_opinion
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step, table
from graphc.system.quotas import usable_cores

_TURNS = 5
_TURN_SECONDS = 0.2
_PAUSE = 0.1  # for the other side's threads to stop spinning


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--runs", type=positive, help="timed calls; by default, about a second's worth")
    add_checks(parser)
    add_report(parser)


def _timed(call: Callable[[], object]) -> float:
    begin = time.perf_counter()
    call()
    return time.perf_counter() - begin


def _times(calls: Mapping[str, Callable[[], object]], runs: int | None) -> dict[str, list[float]]:
    """The sides take turns, so that a change in the machine's load falls on both."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(min(runs or _TURNS, _TURNS)):
        for name, call in calls.items():
            time.sleep(_PAUSE * (len(calls) > 1))
            call()  # it prepares weights, wakes threads and fills caches
            if runs:
                times[name] += [_timed(call) for _ in range(turn, runs, _TURNS)]
                continue
            end = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                times[name].append(_timed(call))
    return times


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    program, call = subject.program, call_for(subject)
    opinion = second_opinion(subject, call)
    calls: dict[str, Callable[[], object]] = {"graphc": partial(program, call.values)}
    if opinion.run:
        calls["onnxruntime"] = opinion.run
    with step("timing"):
        times = _times(calls, options.runs)
    figures = {
        name: {
            "best_seconds": min(seconds),
            "median_seconds": statistics.median(seconds),
            "runs": len(seconds),
        }
        for name, seconds in times.items()
    }
    medians = [figure["median_seconds"] for figure in figures.values()]
    speedup = medians[1] / medians[0] if opinion.run else None
    threads, memory = program._threads or usable_cores(), program.peak_memory(call.dims)
    rows = [
        [name, *(f"{figure[key] * 1e3:.3f}" for key in ("best_seconds", "median_seconds")), figure["runs"]]
        for name, figure in figures.items()
    ]
    lines = [
        f"{program.stats.kernels} kernels on {program.device}, threads={threads}, peak {memory:,} bytes; "
        f"loaded and compiled in {subject.seconds:.2f} s",
        table([["", "best ms", "median ms", "runs"], *rows]),
        *(
            [f"graphc is {speedup:.2f} times as fast as onnxruntime on the CPU, by the medians"]
            if speedup
            else []
        ),
        f"\n{opinion}" if subject.is_onnx else "",
    ]
    facts = {
        "threads": threads,
        "kernels": program.stats.kernels,
        "peak_memory": memory,
        "compile_seconds": subject.seconds,
        **figures["graphc"],
        "speedup": speedup,
        "onnxruntime": opinion.facts | figures.get("onnxruntime", {}),
    }
    return Answer("\n".join(lines).rstrip(), call.facts | facts, opinion.ok)
