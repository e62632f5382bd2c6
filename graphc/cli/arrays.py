"""Arrays in the files that users give and get: .npy, .npz and .safetensors. Never a pickle."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from graphc.backends import host_memory
from graphc.errors import FormatError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.weights import foreign, load_weights, save_weights
from graphc.weights.atomic import replacing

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


def _read_npy(stream: IO[bytes], nbytes: int) -> Array:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which graphc does not open; save an array of numbers"
        )
    if math.prod(shape) * dtype.itemsize > nbytes - stream.tell():
        raise ValueError(f"it is truncated: {dtype}{shape} does not fit in {nbytes:,} bytes")
    host_memory.require(nbytes, "an input")
    stream.seek(0)
    array: Array = npy.read_array(stream, allow_pickle=False)
    return array.view(dtypes.bfloat16) if dtype == np.dtype("V2") else array  # .npy has no name for it


def _read_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise ValueError("it is a pickle from torch.save; use numpy.save on the tensor's .numpy()")
        return {
            member.filename.removesuffix(".npy"): _read_npy(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def read(path: Path) -> Array | dict[str, Array]:
    start, expected = foreign.start_of(path), "a .npy, .npz or .safetensors file"
    if foreign.is_safetensors(start):
        return load_weights(path)
    try:
        if start.startswith(npy.MAGIC_PREFIX):
            with path.open("rb") as stream:
                return _read_npy(stream, path.stat().st_size)
        if start.startswith(b"PK"):
            return _read_npz(path)
    except _DAMAGE as error:
        raise FormatError(f"{path}: it is damaged, or holds no plain arrays: {error}") from None
    raise FormatError(f"{path}: {foreign.mistaken_for(start, expected) or f'it is not {expected}'}")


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
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, array)
