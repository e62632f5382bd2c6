"""Named arrays and metadata in a safetensors file, with checksums. See docs/formats.md.

The safetensors package validates a file. The bytes are moved here, so that each piece is summed while it is
in the processor's cache, and because that package writes metadata in another order every time.
"""

from __future__ import annotations

import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphc.backends import host_memory
from graphc.errors import FormatError, GraphcError, LimitError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.weights import checksums, foreign
from graphc.weights.kinds import METADATA, read_header

CHECKSUM_KEY = "graphc.crc32"
_PAIRS_KEY = "graphc.complex128"  # the format lacks that dtype: these arrays are stored as pairs of F64
_PIECE = 256 << 10
_DTYPES = {
    "BOOL": dtypes.bool_,
    "BF16": dtypes.bfloat16,
    "C64": dtypes.complex64,
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def pieces(array: Array) -> Iterator[memoryview]:
    """The bytes of a row-major array."""
    data = array.reshape(-1).view(dtypes.uint8).data
    return (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))


def _described(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}


def _entries(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """The widest dtypes come first, which aligns every array for readers that map the file."""
    entries, start = {}, 0
    for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)):
        array = arrays[name]
        offsets = [start, start := start + array.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    return entries


def _header(entries: Mapping[str, Any], metadata: Mapping[str, str], checksum: int) -> bytes:
    metadata = checksums.added({**metadata, CHECKSUM_KEY: f"{checksum:08x}"}, _described(entries))
    text = json.dumps({METADATA: metadata, **entries}, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write(arrays: Mapping[str, Array], metadata: Mapping[str, str], stream: IO[bytes]) -> None:
    entries, checksum = _entries(arrays), 0
    data_start = len(_header(entries, metadata, checksum))
    for name in sorted(arrays):
        stream.seek(data_start + entries[name]["data_offsets"][0])
        # Copies, so that the checksum is that of the file even if another thread trains meanwhile.
        for piece in map(bytes, pieces(arrays[name])):
            checksum = zlib.crc32(piece, checksum)
            stream.write(piece)
    stream.seek(0)
    stream.write(_header(entries, metadata, checksum))


def write(arrays: Mapping[str, Array], metadata: Mapping[str, str], draft: Path, target: Path) -> None:
    """Write row-major `arrays` into the `draft` of `target`."""
    if pairs := {name: dtypes.as_pairs(x) for name, x in arrays.items() if x.dtype == dtypes.complex128}:
        arrays, metadata = {**arrays, **pairs}, {**metadata, _PAIRS_KEY: json.dumps(sorted(pairs))}
    try:
        with draft.open("wb") as stream:
            _write(arrays, metadata, stream)
    except OSError as error:
        raise OSError(f"cannot write {target}: {error.strerror}") from error


def _what_is_wrong(path: Path, expected: str, error: Exception) -> str:
    if foreign.is_safetensors(foreign.start_of(path)):
        return f"the file is truncated or damaged: it has {path.stat().st_size:,} bytes ({error})"
    return foreign.why_not(path, expected, f", or is truncated or damaged ({error})")


def _allocated(entries: Mapping[str, Any], path: Path) -> dict[str, Array]:
    nbytes = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    host_memory.require(nbytes, f"loading {path}")
    return {
        name: np.empty(entry["shape"], _DTYPES[entry["dtype"]]) for name, entry in sorted(entries.items())
    }


def _mapped(entries: Mapping[str, Any], stream: BufferedReader, path: Path) -> dict[str, Array]:
    position = stream.raw.tell()
    with host_memory.refusal_explained(path.stat().st_size, f"mapping {path}"):
        whole = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    stream.raw.seek(position, os.SEEK_SET)  # on Windows, mapping a file rewinds it
    data = np.frombuffer(whole, dtypes.uint8)[stream.tell() :]
    return {
        name: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in sorted(entries.items())
    }


def _scratch_pieces(nbytes: int) -> Iterator[memoryview]:
    """As `pieces`, but all in one buffer, so that summing a mapped file leaves none of it in the process."""
    scratch = memoryview(bytearray(min(nbytes, _PIECE)))
    return (scratch[: nbytes - start] for start in range(0, nbytes, _PIECE))


def _read(
    stream: BufferedReader, path: Path, check: Callable[[Mapping[str, str], Path], None], mapped: bool
) -> tuple[dict[str, Array], dict[str, str]]:
    entries = read_header(stream)
    metadata, data_start = entries.pop(METADATA, None) or {}, stream.tell()
    check(metadata, path)
    checksums.check(metadata, _described(entries), metadata, path)
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"{path}: '{name}' has the dtype {entry['dtype']}, which graphc does not have")
    arrays, checksum = _mapped(entries, stream, path) if mapped else _allocated(entries, path), 0
    for name, array in arrays.items() if CHECKSUM_KEY in metadata or not mapped else ():
        stream.seek(data_start + entries[name]["data_offsets"][0])
        for piece in _scratch_pieces(array.nbytes) if mapped else pieces(array):
            # Not mapped: a file that shrinks meanwhile is then an error, not a crash.
            if stream.readinto(piece) < len(piece):
                raise ValueError(f"it ends within '{name}'")
            if CHECKSUM_KEY in metadata:
                checksum = zlib.crc32(piece, checksum)
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != f"{checksum:08x}":
        raise checksums.mismatch(path, "values")
    for name in json.loads(metadata.pop(_PAIRS_KEY, "[]")):
        if name not in arrays or (arrays[name].dtype, arrays[name].shape[-1:]) != (dtypes.float64, (2,)):
            raise ValueError(f"it has no pairs of floats called {name!r:.60}")
        arrays[name] = dtypes.from_pairs(arrays[name])
    return arrays, metadata


def read(
    path: Path, expected: str, check: Callable[[Mapping[str, str], Path], None], mapped: bool = False
) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, and the metadata, which has passed `check` before any array is read."""
    from safetensors import SafetensorError, safe_open

    foreign.start_of(path)  # its errors for what cannot be opened, or read twice
    try:
        # safe_open compares the sizes that the header claims with each other and with the file's.
        with path.open("rb") as stream, safe_open(path, "np", backend="pread"):
            return _read(stream, path, check, mapped)
    except GraphcError:
        raise
    except MemoryError:
        raise LimitError(
            f"loading {path} needs {path.stat().st_size:,} bytes, which the system refuses"
        ) from None
    except (SafetensorError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FormatError(f"{path}: {_what_is_wrong(path, expected, error)}") from None
