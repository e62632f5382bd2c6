"""GGUF files against the gguf package, damaged ones, and weights as memory maps."""

import struct
import sys
import time
import tracemalloc
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import graphc as gc
from graphc.backends import host_memory
from graphc.errors import FormatError, LimitError
from graphc.tensors.blocks import FORMATS
from graphc.weights import map_weights
from graphc.weights.gguf_file import GgufModel
from tests.weights.gguf_files import written

ROWS = {f"w{at}": np.full((2, 8), at, np.float32) for at in range(5)}


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=(), tensors=(), counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors])


def key(*words, name=b"key"):
    """Its type, and for an array that of its items and their count."""
    return text(name) + struct.pack("<IIQ"[: len(words) + 1], *words)


def tensor(dims, kind=0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def resident_bytes(path):
    mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    assert mappings
    return sum(int(rest.split("Rss:")[1].split()[0]) << 10 for rest in mappings)


def test_every_type_loads_with_the_bits_of_the_gguf_package(tmp_path, rng):
    floats = rng.normal(size=(3, 5)).astype(np.float32)
    halves = floats.astype(ml_dtypes.bfloat16)
    blocks = {
        name: rng.integers(0, 256, (3, 2, 3000 * own.nbytes), np.uint8) for name, own in FORMATS.items()
    }
    plain = {"F32": floats, "F16": floats.astype(np.float16), "empty": floats[:0]}
    tensors = (
        plain | {"BF16": (halves.view(np.uint8), "BF16")} | {name: (x, name) for name, x in blocks.items()}
    )
    loaded = gc.load_weights(written(tmp_path / "no suffix", tensors))
    with np.errstate(all="ignore"):
        decoded = {name: gguf.dequantize(x, gguf.GGMLQuantizationType[name]) for name, x in blocks.items()}
    assert list(loaded) == list(tensors)
    for name, wanted in (plain | {"BF16": halves} | decoded).items():
        assert loaded[name].dtype == wanted.dtype and loaded[name].flags.writeable
        np.testing.assert_array_equal(loaded[name], wanted, strict=True)


def test_a_model_has_its_metadata_and_read_only_maps(tmp_path):
    metadata = {"count": 3, "share": 0.5, "flag": True, "name": "é", "words": ["a", "日本"], "ids": [1, 2]}
    blocks = np.zeros((2, 34), np.uint8)
    model = GgufModel(written(tmp_path / "m.gguf", {"w": (blocks, "Q8_0")}, metadata))
    kinds = [int, float, bool, str, list[str], list[int]]
    assert {name: model.get(name, kind) for name, kind in zip(metadata, kinds)} == metadata
    array, format = model.arrays["w"]
    assert (array.shape, format, array.flags.writeable) == ((2, 34), "Q8_0", False)
    for name, kind in [("name", int), ("ids", int), ("ids", list[str]), ("count", list[int])]:
        with pytest.raises(FormatError, match=f"its {name} must be"):
            model.get(name, kind)


def test_a_large_vocabulary_stays_in_the_file(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(header([key(9, 8, 50_000) + text(b"token") * 50_000]))
    GgufModel(path)
    tracemalloc.start()
    model = GgufModel(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000 and model.get("key", list[str]) == ["token"] * 50_000


@pytest.fixture
def parts(tmp_path):
    written(tmp_path / "m.gguf", ROWS, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_a_split_model_opens_from_any_part_or_its_folder(parts, tmp_path):
    written(tmp_path / "mmproj-F16.gguf", ROWS)
    (tmp_path / "._m.gguf").write_bytes(b"what macOS leaves")
    assert len(parts) == 3
    for path in [*parts, tmp_path]:
        np.testing.assert_equal(gc.load_weights(path), ROWS)
    written(tmp_path / "other.gguf", ROWS)
    with pytest.raises(FormatError, match=r"several GGUF models.*m-00001-of-00003\.gguf, other\.gguf"):
        gc.load_weights(tmp_path)


def test_a_part_that_is_missing_renamed_or_misplaced_is_named(parts, tmp_path):
    renamed = parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(FormatError, match=r"missing, such as m-00002-of-00003\.gguf"):
        gc.load_weights(parts[0])
    with pytest.raises(FormatError, match="one of 3 parts, whose names must end"):
        gc.load_weights(renamed)
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(FormatError, match="not part 2 of 3"):
        gc.load_weights(parts[0])
    parts[1].write_bytes(renamed.read_bytes().replace(b"w2", b"w0"))
    with pytest.raises(FormatError, match="not those of one model"):
        gc.load_weights(parts[0])


ABSURD = {
    "1,152,921,504,606,846,976 tensors": header(counts=(1 << 60, 0)),
    "20,000 keys": header(counts=(0, 20_000)),
    "8,000,000 strings": header([key(9, 8, 8_000_000)]),
    "its header needs 4,611": header([key(9, 4, 1 << 60)]),
    "its header needs 18,446": header([key(8) + b"\xff" * 8]),
    "its header needs 9,223": header([key(9, 8, 2) + struct.pack("<Q", 1 << 63)]),
    "claims 300,000,051 bytes": header([key(9, 0, 300_000_000)]),
    "nested arrays": header([key(9) + struct.pack("<IQ", 9, 1) * 5000]),
    "99.* is not a valid GGUFValueType": header([key(99)]),
    "the key 'key' twice": header([key(4, 1)] * 2),
    "not UTF-8": header([key(4, 1, name=b"\xff")]),
    "alignment": header([key(4, 0, name=b"general.alignment")]),
    "version 4": header(version=4),
    "big-endian": header(version=3 << 24),
    "the type Q3_K; graphc has F32, F16, BF16, Q4_0": header([], [tensor([256], 11)]),
    "the type number 999": header([], [tensor([256], 999)]),
    "1,000 axes": header([], [tensor([1] * 1000)]),
    "claims the shape": header([], [tensor([1 << 32, 1 << 32])]),
    r"claims the shape \(0,": header([], [tensor([1 << 63, 0])]),
    "'w' needs 18,446": header([], [tensor([8], offset=2**64 - 32)]),
    "Q4_K has blocks of 256": header([], [tensor([32], 12)]),
    "the tensor 'w' twice": header([], [tensor([8])] * 2),
    "'w' and 'v' overlap": header([], [tensor([16]), tensor([8], offset=32, name=b"v")]),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "it is not a GGUF file": b"lmgg",
}


@pytest.mark.parametrize("problem", ABSURD)
def test_a_bad_header_is_named_at_once(tmp_path, problem):
    with (path := tmp_path / "m.gguf").open("wb") as stream:
        stream.write(ABSURD[problem])
        stream.truncate(1 << 29)  # zeros read as ever more empty strings
    start = time.process_time()
    with pytest.raises(FormatError, match=rf"m\.gguf: .*{problem}"):
        gc.load_weights(path)
    assert time.process_time() - start < 2


def test_a_file_that_ends_anywhere_is_truncated(tmp_path):
    whole = written(tmp_path / "m.gguf", {"w": ROWS["w1"]}, {"words": ["a", "bc"], "ids": [1]}).read_bytes()
    for length in range(4, len(whole)):
        (path := tmp_path / f"{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(FormatError, match=f"truncated or damaged: it has {length} bytes"):
            gc.load_weights(path)


def test_decoded_weights_must_fit_the_memory(tmp_path, monkeypatch):
    with (path := tmp_path / "m.gguf").open("wb") as stream:
        stream.write(header([], [tensor([1 << 30], 2)]))
        stream.truncate(1 << 30)
    monkeypatch.setattr(host_memory, "available", lambda: (1 << 31, "in this test"))
    monkeypatch.setattr(host_memory._ledger, "room", 0)
    with pytest.raises(LimitError, match="needs 4,294,967,296 bytes"):
        gc.load_weights(path)


def test_a_missing_package_is_named_with_its_extra(tmp_path, monkeypatch):
    path = written(tmp_path / "m.gguf", ROWS)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModuleNotFoundError, match="the gguf package, which is graphc's `hub` extra"):
        gc.load_weights(path)


@pytest.mark.parametrize("max_shard_size", [None, 1000])
def test_mapped_safetensors_are_checked_and_take_no_memory(tmp_path, rng, max_shard_size):
    large = rng.normal(size=1_000_001).astype(np.float32)
    weights = {"large": large, "tied": large, "half": np.ones(3, ml_dtypes.bfloat16), "none": np.ones((0, 2))}
    gc.save_weights(weights, tmp_path, max_shard_size=max_shard_size)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    mapped = map_weights(tmp_path)
    assert resident_bytes(path) == 0 and not any(array.flags.writeable for array in mapped.values())
    np.testing.assert_equal(mapped, gc.load_weights(tmp_path))
    assert mapped["tied"] is mapped["large"]
    del mapped
    damaged = bytearray(path.read_bytes())
    damaged[-100] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(FormatError, match="checksum of its values"):
        map_weights(tmp_path)
    path.write_bytes(damaged[:-100])
    with pytest.raises(FormatError, match="truncated"):
        map_weights(tmp_path)
