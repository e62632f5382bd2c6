"""How every example treats a user's mistake: one line that names it, and no traceback."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import graphc as gc


class Mistake(Exception):
    """Something that the user can put right."""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Mistake(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise Mistake(f"{path} holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
    return text


@contextlib.contextmanager
def mistakes_as_messages(extra: str = "hub") -> Iterator[None]:
    """`extra` is the one that brings the script's optional packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is missing; in graphc's folder, run: pip install '.[{extra}]'")
    except BrokenPipeError:  # as after `| head`
        sys.exit(1)
    except (Mistake, gc.GraphcError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
