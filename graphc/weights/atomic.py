"""Writing a file that a user names: in one step, through links, and never over a save of another kind."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphc.errors import UsageError
from graphc.system import files
from graphc.weights import kinds
from graphc.weights.kinds import Kind


def status_of(path: Path) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return path.stat()
    return None


@contextmanager
def renaming(target: Path, like: os.stat_result | None) -> Iterator[Path]:
    """A draft that takes the name `target`, even from a link, with the owner and permissions of `like`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    with scratch:
        draft = Path(scratch.name, "draft")
        yield draft
        files.flush(draft)
        files.replace(draft, target, like)
    files.flush(target.parent)


@contextmanager
def _copying(target: Path | int) -> Iterator[Path]:
    """A draft whose bytes go into `target` once they are all there."""
    with tempfile.TemporaryDirectory(prefix="graphc-") as scratch:
        draft = Path(scratch, "draft")
        yield draft
        with draft.open("rb") as source, open(target, "wb", closefd=isinstance(target, Path)) as sink:
            shutil.copyfileobj(source, sink)


def check_replaceable(target: Path, replaces: Collection[Kind] = ()) -> None:
    if target.is_dir() or target.is_block_device() or target.is_socket():
        raise UsageError(f"{target} is not an ordinary file or a pipe, so it cannot be written")
    if (held := kinds.kind_of(target)) and held not in replaces:
        raise UsageError(
            f"{target} holds {held.value}, which this would destroy; name another file, or remove it first"
        )


@contextmanager
def replacing(target: Path, replaces: Collection[Kind] = ()) -> Iterator[Path]:
    """A draft to write, which becomes `target` if the block ends well. Until then the old file stays.

    Weights, a checkpoint or a program there give way only if their kind is in `replaces`.
    """
    check_replaceable(target, replaces)
    old = status_of(target)  # it raises for a circle of links
    place = Path(os.path.realpath(target)) if target.is_symlink() else target
    if old and (descriptor := files.descriptor_of(target)) is not None:
        # Its file may be a shell's log, which a rename or a new opening would empty.
        writer = _copying(descriptor)
    elif old and not stat.S_ISREG(old.st_mode):
        writer = _copying(target)
    elif old and not replaces and not os.access(place.parent, os.W_OK):
        writer = _copying(target)  # a report can be made again, so it may do without the rename
    else:
        writer = renaming(place, old)
    with writer as draft:
        yield draft


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(Path(path)) as draft:
        draft.write_text(text, "utf-8")
