"""Arrays in users' files: .npy, .npz, .safetensors and, to read, JSON. Never a pickle."""

from __future__ import annotations

import io
import json
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from graphc.backends import host_memory
from graphc.errors import FormatError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.weights import file, foreign, save_weights
from graphc.weights.atomic import replacing

_EXPECTED = "a .npy, .npz, .safetensors or JSON file"
_PIPE_READ = 1 << 20
_JSON_GROWTH = 12  # from a number's digits to a Python number in a list, and then an array's element
# What NumPy's header parser and zipfile raise between them.
_DAMAGE = (
    ValueError,
    TypeError,
    SyntaxError,
    TokenError,
    EOFError,
    OSError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def _read_npy(stream: IO[bytes], nbytes: int, path: Path) -> Array:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which graphc does not open; save an array of numbers"
        )
    if math.prod(shape) * dtype.itemsize > nbytes - stream.tell():
        raise ValueError(f"it is truncated: {dtype}{shape} does not fit in {nbytes:,} bytes")
    host_memory.require(nbytes, f"loading {path}")
    stream.seek(0)
    array: Array = npy.read_array(stream, allow_pickle=False)
    return array.view(dtypes.bfloat16) if dtype == np.dtype("V2") else array  # .npy has no name for it


def _read_npz(stream: IO[bytes], path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(stream) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise ValueError("it is a pickle from torch.save; use numpy.save on the tensor's .numpy()")
        return {
            member.filename.removesuffix(".npy"): _read_npy(archive.open(member), member.file_size, path)
            for member in archive.infolist()
        }


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"it gives {repeated[0]!r} twice")
    return dict(pairs)


def _read_json(stream: IO[bytes], nbytes: int, path: Path) -> Any:
    host_memory.require(_JSON_GROWTH * nbytes, f"loading {path} as JSON")
    try:
        return json.load(stream, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: it is not {_EXPECTED}; read as JSON, the fault is: {error}") from None


def _opened(path: Path) -> IO[bytes]:
    """A stream that can seek. A pipe's bytes are kept in memory for that."""
    if path.is_file():
        return path.open("rb")
    kept = io.BytesIO()
    with path.open("rb") as pipe:
        while piece := pipe.read(_PIPE_READ):
            host_memory.require(len(piece), f"reading on from {path}")
            kept.write(piece)
    return kept


def read(path: Path) -> Any:
    """An array or nested lists, or a dict of those by name."""
    with _opened(path) as stream:
        nbytes = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        start = stream.read(foreign.START_BYTES)
        stream.seek(0)
        if foreign.is_safetensors(start):
            return file.read(path)
        try:
            if start.startswith(npy.MAGIC_PREFIX):
                return _read_npy(stream, nbytes, path)
            if start.startswith(b"PK"):
                return _read_npz(stream, path)
        except _DAMAGE as error:
            raise FormatError(f"{path}: it is damaged, or holds no plain arrays: {error}") from None
        if other := foreign.mistaken_for(start, _EXPECTED):
            raise FormatError(f"{path}: {other}")
        return _read_json(stream, nbytes, path)


def check_writable(names: list[str], path: Path) -> None:
    if path.suffix not in (".npy", ".npz", ".safetensors"):
        raise UsageError(f"--output: {path} must end in .npy, .npz or .safetensors")
    if path.suffix == ".npy" and len(names) != 1:
        raise UsageError(f"--output: a .npy file holds one array, but the outputs are {names}; use .npz")


def _write_npy(stream: IO[bytes], array: Array) -> None:
    npy.write_array(stream, array.astype(dtypes.float32) if array.dtype == dtypes.bfloat16 else array)


def write(arrays: Mapping[str, Array], path: Path) -> None:
    if path.suffix == ".safetensors":
        save_weights(arrays, path)
        return
    with replacing(path) as draft, draft.open("wb") as stream:
        if path.suffix == ".npy":
            _write_npy(stream, *arrays.values())
            return
        with zipfile.ZipFile(stream, "w") as archive:  # numpy.savez takes no array called "file"
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    _write_npy(member, array)
