"""Weights on disk: one safetensors file, a folder of shards with an index, or GGUF."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.weights import file, folder, gguf_file
from graphc.weights.atomic import replacing
from graphc.weights.kinds import Kind, kind_with

__all__ = ["load_weights", "save_weights"]


def load_weights(path: str | os.PathLike[str]) -> dict[str, Array]:
    """NumPy arrays by name, from a safetensors or GGUF file, a shard index, or a folder that holds one."""
    source = folder.weights_in(Path(path)) if Path(path).is_dir() else Path(path)
    if gguf_file.is_meant(source):
        return gguf_file.read(source)
    return folder.read_shards(source) if source.suffix == ".json" else file.read(source)


def map_weights(path: Path) -> dict[str, Array]:
    """As `load_weights` for safetensors, but as read-only memory maps."""
    source = folder.weights_in(path) if path.is_dir() else path
    return (folder.read_shards if source.suffix == ".json" else file.read)(source, mapped=True)


def save_weights(
    weights: Mapping[str, Any], path: str | os.PathLike[str], *, max_shard_size: int | None = None
) -> None:
    """Write tensors or arrays as safetensors. A save that fails leaves the earlier weights whole.

    `path` is a folder if it is one already, ends in a slash, or with `max_shard_size`: the bytes of values in
    one shard, which only a single larger array exceeds. A value that has several names is stored once.
    """
    if max_shard_size is not None and (not isinstance(max_shard_size, int) or max_shard_size < 1):
        raise UsageError(f"save_weights: max_shard_size is a number of bytes, not {max_shard_size!r}")
    target = Path(path)
    if max_shard_size is not None and (target.is_file() or target.suffix == ".safetensors"):
        raise UsageError(f"save_weights: shards go into a folder, and {target} names a file")
    entries = file.entries_of(weights)
    if max_shard_size is not None:
        folder.write_shards(entries, target, max_shard_size)
    elif folder.is_meant(path):
        folder.write_whole(entries, target)
    elif target.suffix == ".json":
        raise UsageError(f"save_weights: {target} names an index; pass its folder and max_shard_size")
    else:
        # A checkpoint's arrays, once loaded and edited, may go back where they came from.
        with replacing(target, [Kind.WEIGHTS, kind_with(weights)]) as draft:
            file.write(entries, draft, target)
