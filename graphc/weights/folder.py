"""A model's folder, laid out as on the Hugging Face hub: one file, or shards and an index that names them.

Where a folder has both, the single file counts. So every save takes effect in one rename or one removal.
A checkpoint has a name of its own beside them. A link in the folder is replaced, not followed, since the user
did not name its target, which may be another model's file or a blob of the hub's cache.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from graphc.backends import host_memory
from graphc.errors import FormatError
from graphc.ir.dtypes import Array
from graphc.weights import checksums, container, file, foreign, gguf_file
from graphc.weights.atomic import check_replaceable, renaming, status_of
from graphc.weights.kinds import Kind, kind_of

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CHECKPOINT = "checkpoint.safetensors"
_SHARD = re.compile(r"model-([0-9a-f]{8}-)?\d+-of-\d+\.safetensors")  # ours, and transformers'


def is_meant(path: str | os.PathLike[str]) -> bool:
    """Whether a save's path is a folder, or a new name that ends in a slash."""
    return Path(path).is_dir() if Path(path).exists() else not os.path.basename(path)


def _first_in(folder: Path, passed_over: Sequence[Kind]) -> Path | None:
    for pattern in (_WHOLE, _INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if kind_of(path) not in passed_over)
        if any(path.match("*-of-[0-9]*.safetensors") for path in found):
            raise FormatError(f"{folder}: it holds shards, but their index {_INDEX} is missing")
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise FormatError(f"{folder}: it holds several sets of weights; pass the path of one of {names}")
        if found:
            return found[0]
    return None


def weights_in(folder: Path) -> Path:
    """The file or index that holds a folder's weights. A checkpoint or a program does not hide them."""
    if (
        found := _first_in(folder, [Kind.CHECKPOINT, Kind.PROGRAM])
        or _first_in(folder, [])
        or gguf_file.model_in(folder)
    ):
        return found
    pickles = sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth"))
    instead = f"; graphc does not open pickles such as {pickles[0]}" if pickles else ""
    raise FormatError(f"{folder}: it holds no .safetensors file{instead}")


def _checkpoint_place(folder: Path) -> Path:
    """Release 0.2 gave a checkpoint the weights' name."""
    return folder / (_WHOLE if kind_of(folder / _WHOLE) is Kind.CHECKPOINT else _CHECKPOINT)


def checkpoint_in(folder: Path) -> Path:
    if (place := _checkpoint_place(folder)).exists():
        return place
    found = [path for path in folder.glob("[!.]*.safetensors") if kind_of(path) is Kind.CHECKPOINT]
    return found[0] if len(found) == 1 else weights_in(folder)


def _shards_of(index: Path) -> dict[str, list[str]]:
    """For each shard, the names that the index puts in it."""
    text = index.read_bytes()
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = foreign.mistaken_for(text, "an index of shards") or f"it is not valid JSON: {error}"
        raise FormatError(f"{index}: {problem}") from None
    fields = document if isinstance(document, dict) else {}
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    file.check_weights_version(metadata, index)
    if not isinstance(fields.get("weight_map"), dict):
        raise FormatError(f"{index}: it is not an index of shards, since it has no 'weight_map' object")
    shards: dict[str, list[str]] = {}
    for name, shard in fields["weight_map"].items():
        if not isinstance(shard, str):
            raise FormatError(f"{index}: the shard of '{name}' is {shard!r}, not a file name")
        shards.setdefault(shard, []).append(name)
    checksums.check(metadata, fields["weight_map"], fields, index)
    return shards


def read_shards(index: Path, mapped: bool = False) -> dict[str, Array]:
    shards = _shards_of(index)
    if missing := [shard for shard in shards if not foreign.beside(index, shard, "shard").is_file()]:
        raise FormatError(f"{index}: shards that it names are missing: {', '.join(map(repr, missing))}")
    if not mapped:
        host_memory.require(
            sum((index.parent / shard).stat().st_size for shard in shards), f"loading {index}"
        )
    weights: dict[str, Array] = {}
    for shard, names in shards.items():
        arrays = file.read(index.parent / shard, mapped)
        if absent := [name for name in names if name not in arrays]:
            raise FormatError(f"{index}: it puts '{absent[0]}' in {shard}, which does not hold it")
        # A tied value's other names are in its shard's metadata, where other readers do not look for data.
        listed = {id(arrays[name]) for name in names}
        weights |= {name: array for name, array in arrays.items() if id(array) in listed}
    return weights


def _named_by(index: Path) -> set[str]:
    """An index that cannot be read gives no right to remove anything."""
    with suppress(OSError, FormatError):
        return set(_shards_of(index))
    return set()


def _make_way(folder: Path) -> tuple[set[Path], os.stat_result | None]:
    """The shards that new weights make obsolete, and the owner and permissions that they inherit."""
    if _checkpoint_place(folder).name == _WHOLE and not os.path.lexists(folder / _CHECKPOINT):
        (folder / _WHOLE).rename(folder / _CHECKPOINT)
    for name in (_WHOLE, _INDEX):
        check_replaceable(folder / name, [Kind.WEIGHTS])
    shards = set(filter(_SHARD.fullmatch, _named_by(folder / _INDEX)))
    kept = (_named_by(index) for index in folder.glob("*.index*.json") if index.name != _INDEX)
    old = (status_of(folder / name) for name in (_WHOLE, *sorted(shards), _INDEX))
    return {folder / name for name in shards.difference(*kept)}, next(filter(None, old), None)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _write(entries: Sequence[file.Entry], path: Path, like: os.stat_result | None) -> None:
    with renaming(path, like) as draft:
        file.write(entries, draft, path)


def write_checkpoint(entries: Sequence[file.Entry], folder: Path) -> None:
    place = _checkpoint_place(folder)
    check_replaceable(place, [Kind.CHECKPOINT])
    _write(entries, place, status_of(place))


def write_whole(entries: Sequence[file.Entry], folder: Path) -> None:
    obsolete, like = _make_way(folder)
    _write(entries, folder / _WHOLE, like)
    _remove([folder / _INDEX, *obsolete])


def _grouped(entries: Sequence[file.Entry], limit: int) -> list[list[file.Entry]]:
    groups: list[list[file.Entry]] = []
    room = 0
    for entry in entries:
        if not groups or entry.array.nbytes > room:
            groups.append([])
            room = limit
        groups[-1].append(entry)
        room -= entry.array.nbytes
    return groups


def _fingerprint(groups: Sequence[Sequence[file.Entry]]) -> str:
    """Other weights get other file names, so that the old index stays true until it is replaced."""
    layout = [[(names, str(array.dtype), array.shape) for names, array in group] for group in groups]
    checksum = zlib.crc32(json.dumps(layout).encode())
    for piece in (piece for group in groups for entry in group for piece in container.pieces(entry.array)):
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"


def write_shards(entries: Sequence[file.Entry], folder: Path, limit: int) -> None:
    groups, (obsolete, like) = _grouped(entries, limit), _make_way(folder)
    fingerprint = _fingerprint(groups)
    shards = {
        folder / f"model-{fingerprint}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    weight_map = {entry.names[0]: path.name for path, group in shards.items() for entry in group}
    metadata = {"total_size": sum(entry.array.nbytes for entry in entries), file.VERSION_KEY: file.VERSION}
    index = {"metadata": checksums.added(metadata, weight_map), "weight_map": weight_map}
    new = [path for path in shards if not path.exists()]
    with renaming(folder / _INDEX, status_of(folder / _INDEX) or like) as draft:
        try:
            for path, group in shards.items():
                _write(group, path, like)
            draft.write_bytes(json.dumps(index, indent=2).encode() + b"\n")
        except BaseException:
            _remove(new)
            raise
    _remove([folder / _WHOLE, *obsolete.difference(shards)])
