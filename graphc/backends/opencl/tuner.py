"""Timing the choices that a template's cost model ranks first, each inside a whole run."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

from graphc.backends.interface import Gain, Timer
from graphc.backends.opencl.executable import Executable
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Tuning
from graphc.schedule.kernels import Kernel
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator

_CANDIDATES, _RUNS = 10, 7
_LEAST_GAIN = 1.02  # less may be noise


def _seconds(executable: Executable, timer: Timer) -> dict[Kernel, float]:
    runs: list[dict[Kernel, float]] = []
    for _ in range(1 + _RUNS):
        runs.append(defaultdict(float))
        for timing in timer(executable):
            runs[-1][executable.plan.launches[timing.launch].kernel] += timing.seconds
    return {kernel: statistics.median(run[kernel] for run in runs[1:]) for kernel in runs[0]}


def fastest(
    plan: Plan, sizes: Evaluator, build: Callable[[Mapping[Kernel, Tuning]], Executable], timer: Timer
) -> tuple[dict[Kernel, Tuning], list[Gain]]:
    """The choices that beat those in use, and what became of each kernel that had any."""
    executable = build({})
    options: dict[Kernel, list[Tuning]] = {}
    firsts: dict[Kernel, int] = {}
    for number, (launch, routine) in enumerate(zip(plan.launches, executable.narrow.routines.of_launch)):
        if launch.kernel not in options:
            own = routine.lowering.options(Sizes(sizes, dict(zip(launch.kernel.dims, launch.sizes))))
            options[launch.kernel], firsts[launch.kernel] = list(own[:_CANDIDATES]), number
    rounds = max(map(len, options.values()), default=0)
    before = _seconds(executable, timer) if rounds else {}
    best = {kernel: seconds / _LEAST_GAIN for kernel, seconds in before.items()}
    winners: dict[Kernel, Tuning] = {}
    for rank in range(rounds):
        tried = {kernel: own[rank] for kernel, own in options.items() if rank < len(own)}
        for kernel, seconds in _seconds(build(tried), timer).items():
            if kernel in tried and seconds < best[kernel]:
                best[kernel], winners[kernel] = seconds, tried[kernel]
    gains = [
        Gain(firsts[kernel], len(own), before[kernel], best[kernel], str(winners[kernel][1]))
        if kernel in winners
        else Gain(firsts[kernel], len(own), before[kernel], before[kernel], None)
        for kernel, own in options.items()
        if own
    ]
    return winners, gains
