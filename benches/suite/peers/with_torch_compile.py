"""torch.compile, with the weights frozen and packed, for the one size that is timed."""

from __future__ import annotations

import timeit
from argparse import Namespace

import torch
from harness import Contender

from suite.peers import Forms
from suite.peers.with_torch import Twin, around_everything  # noqa: F401
from suite.work import Model, Work


def forms(work: Work, options: Namespace) -> Forms:
    torch.compiler.reset()  # past a few compiles of one function, it would quietly run eagerly
    twin = Twin(work, options)
    settings = {"freezing": True} | ({"max_autotune": True, "triton.cudagraphs": True} if twin.on_gpu else {})
    backends = twin.attentions()

    def eager_seconds(name: str) -> float:
        return min(timeit.repeat(twin.contender(twin.module, backends[name]).run, repeat=3, number=1))

    # Attention stays a library call, so the best one in eager mode is the best here.
    best = min(backends, key=eager_seconds) if len(backends) > 1 else next(iter(backends))

    def compiled() -> Contender:
        dynamic = isinstance(work, Model) and work.is_stream
        forward = torch.compile(twin.module, dynamic=dynamic, options=settings)
        contender = twin.contender(forward, backends[best])
        for _ in range(3 * twin.on_gpu):  # its CUDA graph is recorded only after some calls
            contender.run()
        return contender

    return {best: compiled}
