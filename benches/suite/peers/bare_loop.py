"""No work but multiply-adds, to show what more threads can gain on this machine."""

from __future__ import annotations

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import machine
from harness import Contender

from suite.peers import Forms
from suite.work import Work


def forms(work: Work, options: Namespace) -> Forms:
    loop = machine.multiply_adds()

    def on(threads: int) -> Contender:
        pool = ThreadPoolExecutor(threads)
        return Contender(lambda: list(pool.map(loop, [work.flops // threads] * threads)), lambda _: None)

    return {"": lambda: on(options.threads), "one thread": lambda: on(1)}
