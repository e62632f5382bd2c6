"""A model's folder, laid out as on the Hugging Face hub: one file, or shards and an index that names them.

Where a folder has both, the single file counts. So every save takes effect in one rename or one removal.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from graphc.errors import FormatError
from graphc.ir.dtypes import Array
from graphc.weights import file, foreign
from graphc.weights.atomic import replacing

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def weights_in(folder: Path) -> Path:
    """The file or index that holds a folder's weights."""
    for pattern in (_WHOLE, _INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = sorted(folder.glob(pattern))
        if any(path.match("*-of-[0-9]*.safetensors") for path in found):
            raise FormatError(f"{folder}: it holds shards, but their index {_INDEX} is missing")
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise FormatError(f"{folder}: it holds several sets of weights; pass the path of one of {names}")
        if found:
            return found[0]
    pickles = sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth"))
    instead = f"; graphc does not open pickles such as {pickles[0]}" if pickles else ""
    raise FormatError(f"{folder}: it holds no .safetensors file{instead}")


def _shards_of(index: Path) -> dict[str, list[str]]:
    """For each shard, the names that the index puts in it."""
    text = index.read_bytes()
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = foreign.mistaken_for(text, "an index of shards") or f"it is not valid JSON: {error}"
        raise FormatError(f"{index}: {problem}") from None
    fields = document if isinstance(document, dict) else {}
    if isinstance(fields.get("metadata"), dict):
        file.check_weights_version(fields["metadata"], index)
    if not isinstance(fields.get("weight_map"), dict):
        raise FormatError(f"{index}: it is not an index of shards, since it has no 'weight_map' object")
    shards: dict[str, list[str]] = {}
    for name, shard in fields["weight_map"].items():
        if not isinstance(shard, str):
            raise FormatError(f"{index}: the shard of '{name}' is {shard!r}, not a file name")
        shards.setdefault(shard, []).append(name)
    return shards


def read_shards(index: Path) -> dict[str, Array]:
    shards = _shards_of(index)
    if missing := [shard for shard in shards if not foreign.beside(index, shard, "shard").is_file()]:
        raise FormatError(f"{index}: shards that it names are missing: {', '.join(map(repr, missing))}")
    weights: dict[str, Array] = {}
    for shard, names in shards.items():
        arrays = file.read(index.parent / shard)
        if absent := [name for name in names if name not in arrays]:
            raise FormatError(f"{index}: it puts '{absent[0]}' in {shard}, which does not hold it")
        # A tied value's other names are in its shard's metadata, where other readers do not look for data.
        listed = {id(arrays[name]) for name in names}
        weights |= {name: array for name, array in arrays.items() if id(array) in listed}
    return weights


def _old_shards(folder: Path) -> list[Path]:
    """What a save makes obsolete. An index that cannot be read gives no right to remove anything."""
    try:
        shards = _shards_of(folder / _INDEX)
    except (FileNotFoundError, FormatError):
        return []
    return [
        folder / shard for shard in shards if Path(shard).name == shard and shard.endswith(".safetensors")
    ]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def write_whole(entries: Sequence[file.Entry], folder: Path) -> None:
    obsolete = [path for path in _old_shards(folder) if path.name != _WHOLE]
    file.write(entries, folder / _WHOLE)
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


def write_shards(entries: Sequence[file.Entry], folder: Path, limit: int) -> None:
    groups, obsolete = _grouped(entries, limit), _old_shards(folder)
    save = secrets.token_hex(4)  # new names, so that the old index stays true until it is replaced
    shards = {
        folder / f"model-{save}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    index = {
        "metadata": {
            "total_size": sum(entry.array.nbytes for entry in entries),
            file.VERSION_KEY: file.VERSION,
        },
        "weight_map": {entry.names[0]: path.name for path, group in shards.items() for entry in group},
    }
    with replacing(folder / _INDEX) as draft:
        try:
            for path, group in shards.items():
                file.write(group, path)
            draft.write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
        except BaseException:
            _remove(shards)
            raise
    _remove([folder / _WHOLE, *obsolete])
