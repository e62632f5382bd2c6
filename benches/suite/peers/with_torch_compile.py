"""torch.compile, with the weights frozen and packed, for the one size that is timed."""

from __future__ import annotations

import fcntl
import timeit
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from harness import Contender
from torch._inductor.runtime.benchmarking import benchmarker

from suite.peers import Forms
from suite.peers.with_torch import Twin, around_everything  # noqa: F401
from suite.work import Model, Work


@contextmanager
def _alone_on_the_gpu(options: Namespace) -> Iterator[None]:
    """Rows that compile at once take turns to time their candidates, or they would choose badly."""
    with (options.output / "logs" / "tuning.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def forms(work: Work, options: Namespace) -> Forms:
    torch.compiler.reset()  # past a few compiles of one function, it would quietly run eagerly
    twin = Twin(work, options)
    settings = {"freezing": True} | ({"max_autotune": True, "triton.cudagraphs": True} if twin.on_gpu else {})
    backends = twin.attentions()

    def eager_seconds(name: str) -> float:
        return min(timeit.repeat(twin.contender(twin.module, backends[name]).run, repeat=3, number=1))

    # Attention stays a library call, so the best one in eager mode is the best here.
    best = next(iter(backends))
    if twin.on_gpu:
        time_candidate = partial(type(benchmarker).benchmark_gpu, benchmarker)
        benchmarker.benchmark_gpu = _alone_on_the_gpu(options)(time_candidate)
    if twin.on_gpu and (len(backends) > 1 or twin.has_images):  # this is also when cuDNN chooses convolutions
        with _alone_on_the_gpu(options):
            best = min(backends, key=eager_seconds)

    def compiled() -> Contender:
        dynamic = isinstance(work, Model) and work.is_stream
        forward = torch.compile(twin.module, dynamic=dynamic, options=settings)
        contender = twin.contender(forward, backends[best])
        for _ in range(3 * twin.on_gpu):  # its CUDA graph is recorded only after some calls
            contender.run()
        return contender

    return {best: compiled}
