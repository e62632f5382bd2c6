"""The long mode: `python -m tests.property 20000 --processes 16 --minutes 8`.

It goes on after a wrong result, a crash or a hang, and exits with 1 if there was any.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

from tests.property.trial import build_alone, problem_with


def work_through(seeds, options, deadline, outcomes):
    """Each thread feeds a process of its own, so a crash names its seed and takes no other with it."""
    process = None
    for seed in seeds:
        if time.monotonic() > deadline:
            break
        process = process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), build_alone)
        try:
            arguments = seed, options.device, options.patience, options.on_demand, options.chains
            outcomes[seed] = process.submit(problem_with, *arguments).result()
        except BrokenExecutor:
            process, outcomes[seed] = None, "the process crashed or hung"
        if outcomes[seed]:
            print(f"FAILED seed {seed}\n{outcomes[seed]}", flush=True)
    if process:
        process.shutdown()


def main():
    parser = argparse.ArgumentParser("python -m tests.property", description="Random graphs against NumPy.")
    parser.add_argument("graphs", type=int, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no graph after this long")
    parser.add_argument("--patience", type=float, default=120, help="seconds before a graph counts as hung")
    parser.add_argument("--on-demand", action="store_true", help="build only the OpenCL stages that run")
    parser.add_argument("--chains", action="store_true", help="short elementwise chains, at edge values")
    options = parser.parse_args()
    seeds = iter(range(options.first, options.first + options.graphs))
    outcomes, start = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.processes) as threads:
        os.environ.setdefault("GRAPHC_CACHE_DIR", cache)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        arguments = seeds, options, start + 60 * options.minutes, outcomes
        for thread in [threads.submit(work_through, *arguments) for _ in range(options.processes)]:
            thread.result()
    failed = sorted(seed for seed, problem in outcomes.items() if problem)
    print(
        f"{len(outcomes)} of {options.graphs} graphs ran on {options.device} from seed {options.first}, "
        f"in {time.monotonic() - start:.0f} s; {len(failed)} failed: {failed}"
    )
    return bool(failed) or not outcomes


if __name__ == "__main__":
    sys.exit(main())
