"""Making Ctrl-C wait for work that must not be left half done, such as a step's updates."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enums, at many times the cost
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

from graphc.system.signals import INTERRUPTS

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SIGNALS = tuple(map(int, INTERRUPTS))


class Deferral:
    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._deferred: list[int] = []
        self._arrived: dict[int, FrameType | None] = {}

    def begin(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other sees signals
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    self._deferred.append(number)
                    _signal.signal(number, self._arrived.__setitem__)

    def end(self) -> None:
        """Handle what has arrived, and whatever arrives from now on."""
        try:
            self._restore()
        finally:
            self._restore()  # a handler that was put back may have raised before the rest were
            while self._arrived:
                number, frame = self._arrived.popitem()
                self._handlers[number](number, frame)

    def _restore(self) -> None:
        while self._deferred:
            _signal.signal(self._deferred[-1], self._handlers[self._deferred[-1]])
            self._deferred.pop()

    def pause(self) -> None:
        """For a moment at which nothing has been written yet."""
        if self._arrived:
            self.end()
            self.begin()


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Signals that arrive during a call are handled when it ends."""

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        deferral = Deferral()
        try:
            deferral.begin()
            return function(*arguments, **named)
        finally:
            deferral.end()

    return call
