"""What every reader of others' files asks: is this some other kind of file, and may it name that one?"""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from graphc.errors import FormatError, UsageError

START_BYTES = 32
_PICKLE_ADVICE = (
    "graphc opens no pickles, since they can run code; save it as safetensors or export it to ONNX"
)
_MAGIC = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    b"PK\x03\x04": f"a zip archive, such as the pickle that torch.save writes. {_PICKLE_ADVICE}",
    **{bytes([0x80, protocol]): f"a pickle. {_PICKLE_ADVICE}" for protocol in range(2, 6)},
    b"GGUF": "a GGUF file",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    **dict.fromkeys(
        (b"<!doctype html", b"<!DOCTYPE html", b"<html"), "a web page, as a failed download leaves"
    ),
}


def start_of(path: Path) -> bytes:
    """Enough of a file to tell its kind."""
    if path.is_fifo():
        raise UsageError(f"{path} is a pipe, which can be read only once; save its bytes to a file first")
    with path.open("rb") as stream:
        return stream.read(START_BYTES)


def is_safetensors(start: bytes) -> bool:
    """They begin with a header's length, and then its JSON."""
    return start[4:10] == b'\0\0\0\0{"'


def mistaken_for(start: bytes, expected: str) -> str | None:
    """What a file that begins with `start` is, if plainly not the `expected` kind, as in "an ONNX model"."""
    if not start:
        return "the file is empty"
    if is_safetensors(start):
        return f"it is not {expected}: it is a safetensors file, which holds weights or a saved program"
    found = next((what for magic, what in _MAGIC.items() if start.startswith(magic)), None)
    return found and f"it is not {expected}: it is {found}"


def why_not(path: Path, expected: str, otherwise: str = "") -> str:
    """As `mistaken_for`, for a file that is known not to be that. `otherwise` ends the plainest answer."""
    return mistaken_for(start_of(path), expected) or f"it is not {expected}{otherwise}"


def beside(model: Path, name: str, what: str) -> Path:
    """The file that `model` calls `name`. Neither its path nor a link may lead out of the model's folder."""
    place, folder = PureWindowsPath(name), model.parent.resolve()  # Windows' rules cover both separators
    if place.anchor or ".." in place.parts or "\0" in name:
        raise FormatError(f"{model}: the {what} path {name!r} leaves the model's folder")
    # The Hugging Face cache is made of links from its snapshots to the blobs of a model, or of all models.
    caches = [part for part in folder.parents if part.name == "snapshots"]
    allowed = [folder, *(owner / "blobs" for part in caches for owner in part.parents[:2])]
    target = Path(os.path.realpath(folder / name))
    if not any(map(target.is_relative_to, allowed)):
        raise FormatError(
            f"{model}: the {what} path {name!r} leaves the model's folder, by a link to {target}; "
            "if you trust that file, copy it in"
        )
    return model.parent / name
