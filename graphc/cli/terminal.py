"""What the commands print: an answer on standard output, and notes and progress on standard error."""

from __future__ import annotations

import json
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_LONG_SECONDS = 5.0
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


class Answer(NamedTuple):
    text: str
    facts: Mapping[str, Any]  # the same, for --json
    ok: bool = True


def printable(text: str) -> str:
    """A name in a model must not steer the terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def step(doing: str, count: str = "{} of {}") -> Iterator[Callable[[int, int], None]]:
    """A spinner and a clock on a terminal; in a log, a line now and then. `count` shows (done, total)."""
    latest, is_over, is_terminal = [doing], threading.Event(), sys.stderr.isatty()
    progress = Progress(
        SpinnerColumn("line"),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True, force_terminal=is_terminal),
        transient=True,
        refresh_per_second=4,
    )
    task = progress.add_task(printable(doing))

    def advance(done: int, total: int) -> None:
        latest[0] = f"{doing}: {count.format(done, total)}"
        progress.update(task, description=printable(latest[0]))

    def log() -> None:
        while not is_over.wait(_LONG_SECONDS):
            note(f"{latest[0]} ...")

    if not is_terminal:
        threading.Thread(target=log, daemon=True).start()
    try:
        with progress if is_terminal else nullcontext():
            yield advance
    finally:
        is_over.set()


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns, which no terminal's width cuts short."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, complex):
        value = value.real, value.imag
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(facts: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they are the strings "NaN", "Infinity" and "-Infinity"."""
    return json.dumps(_finite(facts), allow_nan=False, default=str)
