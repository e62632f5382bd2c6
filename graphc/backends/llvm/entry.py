"""The one way into LLVM. This module does not import llvmlite, so that importing it can come this way too."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

from graphc.interrupts import Arguments, Result, uninterrupted
from graphc.locks import exit_waits_for, fork_waits_for

lock = fork_waits_for()
exit_waits_for(lock)


def enters_llvm(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Ctrl-C, a fork and the process's exit all wait for a call. It must free the LLVM objects that it drops.

    An interrupt inside llvmlite can free an object twice, or leave its lock held.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with lock:
            return function(*arguments, **named)

    return uninterrupted(call)
