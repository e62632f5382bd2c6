"""Replacing a file in one step."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A draft to write, which becomes `target` if the block ends well. Until then the old file stays."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.touch()
        # Read first, since a writer may put a private file in the draft's place.
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        _flush(draft, os.O_RDWR)
        draft.chmod(mode)
        draft.replace(target)
    if os.name == "posix":
        _flush(target.parent, os.O_RDONLY)
