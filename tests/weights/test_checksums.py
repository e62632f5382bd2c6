import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import graphc as gc
from graphc.weights import container
from tests.weights import saves
from tests.weights.saves import LOADS, SAVES, WEIGHTS, assert_whole, contents

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checksums_v1"


def metadata_of(path):
    with safetensors.safe_open(path, "np") as opened:
        return opened.metadata()


@pytest.mark.parametrize("kind", SAVES)
@pytest.mark.linux
def test_every_flipped_bit_is_found(kind, tmp_path):
    SAVES[kind](tmp_path / kind)
    assert_whole(kind, tmp_path / kind)
    files = contents(tmp_path)
    assert len(files) == (3 if kind == "shards" else 1)
    for name, whole in files.items():
        with (tmp_path / name).open("r+b", buffering=0) as stream:
            for at, byte in enumerate(whole):
                for bit in range(8):
                    os.pwrite(stream.fileno(), bytes([byte ^ 1 << bit]), at)
                    if name.endswith(".json") and means_the_same(tmp_path / name, whole):
                        continue
                    with pytest.raises(gc.FormatError):
                        LOADS[kind](tmp_path / kind)
                os.pwrite(stream.fileno(), bytes([byte]), at)


def means_the_same(index, whole):
    """The digits of an escape may be of either case."""
    try:
        return json.loads(index.read_bytes()) == json.loads(whole)
    except ValueError:
        return False


def test_a_large_array_is_checked_to_its_end_by_the_documented_sums(tmp_path, rng):
    path, arrays = tmp_path / "w", {"b": rng.random(100_001), "a": np.arange(3, dtype="uint8")}
    gc.save_weights(arrays, path)
    metadata = metadata_of(path)
    assert metadata["graphc.crc32"] == f"{zlib.crc32(arrays['a'].tobytes() + arrays['b'].tobytes()):08x}"
    claimed, described = metadata.pop("graphc.header"), {"a": ["U8", [3]], "b": ["F64", [100_001]]}
    text = json.dumps([metadata, described], sort_keys=True, separators=(",", ":"))
    assert claimed == f"graphc-crc32:{zlib.crc32(text.encode()):08x}"
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["b"], arrays["b"])
    whole = bytearray(path.read_bytes())
    whole[-4] ^= 1
    path.write_bytes(whole)
    with pytest.raises(gc.FormatError, match="checksum of its values"):
        gc.load_weights(path)


@pytest.mark.parametrize("kind", SAVES)
def test_the_first_files_with_checksums_still_open(kind):
    assert_whole(kind, FIXTURE / kind)


def test_another_tool_may_add_metadata_and_must_drop_the_sums_to_edit(tmp_path):
    path = tmp_path / "w"
    gc.save_weights(WEIGHTS, path)
    arrays, metadata = safetensors.numpy.load_file(path), metadata_of(path)
    safetensors.numpy.save_file(arrays, path, metadata | {"license": "mit"})
    assert_whole("weights", path)
    safetensors.numpy.save_file(arrays | {"steps": np.array(8)}, path, metadata)
    with pytest.raises(gc.FormatError, match="another program changed it"):
        gc.load_weights(path)
    del metadata["graphc.crc32"], metadata["graphc.header"]
    safetensors.numpy.save_file(arrays | {"steps": np.array(8)}, path, metadata)
    assert gc.load_weights(path)["steps"] == 8


def test_weights_that_change_during_a_save_still_load(tmp_path, monkeypatch):
    weight = np.zeros(4)

    def summed_then_changed(data, start=0, crc32=zlib.crc32):
        result = crc32(data, start)
        weight[:] += 1
        return result

    monkeypatch.setattr(container.zlib, "crc32", summed_then_changed)
    gc.save_weights({"w": weight}, tmp_path / "w")
    assert 0 < gc.load_weights(tmp_path / "w")["w"][0] < weight[0]


def test_two_processes_save_the_same_bytes(tmp_path):
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(gc.__file__).parents[1])}
        subprocess.run([sys.executable, saves.__file__, tmp_path / seed], env=environment, check=True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") != {}
