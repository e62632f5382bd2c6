import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import graphc as gc
from graphc.backends import host_memory
from graphc.ir import dtypes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "weights_v1"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90868376\n"
OLD = {name: np.full(4, at, np.float32) for at, name in enumerate("abc")}
NEW = {name: np.full(4, 9, np.float32) for name in "abc"}
BOTH_LAYOUTS = pytest.mark.parametrize("limit", [None, 32], ids=["whole", "sharded"])


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@BOTH_LAYOUTS
def test_every_dtype_and_memory_order_comes_back_equal(limit, tmp_path):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {str(dtype): grid.astype(dtype) for dtype in dtypes.ALL} | {
        "column-major": np.asfortranarray(grid),
        "broadcast": np.broadcast_to(grid[0], (5, 4)),
        "backwards": grid[::-1, ::2],
        "scalar": np.array(3),
        "empty": grid[:0],
        "näme with/odd.parts": grid + 1,
    }
    others = {"big-endian": grid.astype(">f4"), "leaf": gc.Parameter(grid), "torch": torch.tensor(grid.T).T}
    gc.save_weights(arrays | others, tmp_path / "new" / "weights", max_shard_size=limit)
    assert_same(gc.load_weights(str(tmp_path / "new" / "weights")), arrays | dict.fromkeys(others, grid))


def test_files_pass_between_pytorch_and_graphc(tmp_path):
    theirs = torch.nn.Linear(3, 2).bfloat16()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "theirs.safetensors")
    ours = gc.nn.Linear(3, 2, dtype="bfloat16")
    ours.load_state_dict(gc.load_weights(tmp_path))
    gc.save_weights(ours.state_dict(), tmp_path / "ours.safetensors")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "ours.safetensors"), theirs.state_dict(), rtol=0, atol=0
    )


def test_sharded_folders_pass_between_transformers_and_graphc(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"], 12)
    model = BertModel(BertConfig(num_hidden_layers=1, **sizes))
    model.save_pretrained(tmp_path, max_shard_size=2000)
    assert (tmp_path / INDEX).exists()
    weights = gc.load_weights(tmp_path)
    assert_same(weights, {name: value.numpy() for name, value in model.state_dict().items()})
    changed = {name: array + 1 for name, array in weights.items()}
    gc.save_weights(changed, tmp_path, max_shard_size=3000)
    reloaded = BertModel.from_pretrained(tmp_path).state_dict()
    assert_same({name: value.numpy() for name, value in reloaded.items()}, changed)


@BOTH_LAYOUTS
def test_a_tied_weight_is_stored_once_and_loads_under_both_names(limit, tmp_path):
    model = gc.nn.Sequential(gc.nn.Embedding(5, 3), gc.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    gc.save_weights(model.state_dict(), tmp_path, max_shard_size=limit)
    stored = [name for path in tmp_path.glob("*.safetensors") for name in safetensors.numpy.load_file(path)]
    assert sorted(stored) == ["0.weight", "1.bias"]
    assert_same(gc.load_weights(tmp_path), {name: leaf.numpy() for name, leaf in model.state_dict().items()})


@pytest.mark.parametrize("name", ["whole.safetensors", "sharded", f"sharded/{INDEX}"])
def test_files_of_version_1_still_open(name):
    table = np.array([[0.5, -2], [3, 1024]], gc.bfloat16)
    assert_same(gc.load_weights(FIXTURE / name), {"embed": table, "head": table, "steps": np.array(7)})


def test_a_newer_version_says_so(tmp_path):
    safetensors.numpy.save_file(OLD, tmp_path / "model.safetensors", {"graphc.version": "2"})
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {"graphc.version": 2}}))
    for path in tmp_path.iterdir():
        with pytest.raises(gc.FormatError, match=r"newer graphc .* version 2"):
            gc.load_weights(path)


def test_each_save_replaces_the_folders_weights_and_nothing_else(tmp_path):
    (tmp_path / "adapter.safetensors").write_text("mine")
    for weights, limit, files in [(OLD, None, 1), (NEW, 1, 4), (OLD, 32, 3), (NEW, 32, 3), (OLD, None, 1)]:
        gc.save_weights(weights, tmp_path, max_shard_size=limit)
        assert_same(gc.load_weights(tmp_path), weights)
        assert len(names_in(tmp_path)) == files + 1
    assert (tmp_path / "adapter.safetensors").read_text() == "mine"


def test_a_saved_file_has_ordinary_permissions_and_keeps_chosen_ones(tmp_path):
    plain, path = tmp_path / "plain", tmp_path / "model.safetensors"
    plain.touch()
    gc.save_weights(OLD, path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    gc.save_weights(NEW, path)
    assert path.stat().st_mode & 0o777 == 0o640


# A limit on file size stops the save in the middle of its last, large array.
SAVE_UNTIL_STOPPED = """
import resource, signal, sys, numpy as np, graphc as gc, safetensors.numpy
signal.signal(signal.SIGXFSZ, signal.{handling})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
gc.save_weights(dict(a=np.ones(4), b=np.ones(4), c=np.ones(9999)), sys.argv[1], max_shard_size={limit})
"""


@BOTH_LAYOUTS
@pytest.mark.parametrize("killed", [False, True], ids=["failed", "killed"])
def test_an_unfinished_save_leaves_the_old_weights(killed, limit, tmp_path):
    gc.save_weights(OLD, tmp_path, max_shard_size=limit)
    before = names_in(tmp_path)
    script = SAVE_UNTIL_STOPPED.format(handling="SIG_DFL" if killed else "SIG_IGN", limit=limit)
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert_same(gc.load_weights(tmp_path), OLD)
    if killed:
        assert run.returncode == -signal.SIGXFSZ
    else:
        assert "OSError: cannot write" in run.stderr
        assert names_in(tmp_path) == before


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    gc.save_weights(OLD, path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(gc.FormatError, match="truncated" if size else "empty"):
            gc.load_weights(path)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (LFS_POINTER, "Git LFS pointer"),
        (pickle.dumps(OLD), "is a pickle"),
        (b"<!DOCTYPE html><title>404</title>", "not a safetensors file: it is a web page"),
        (with_header({"a": {"dtype": "U8", "shape": [0, 2**63], "data_offsets": [0, 0]}}), "damaged"),
        (with_header({"a": {"dtype": "U8", "shape": [0] * 99, "data_offsets": [0, 0]}}), "damaged"),
        (with_header({"a": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}), "truncated"),
        (with_header({"__metadata__": {"graphc.tied": '{"a": "b"}'}}), "tied weights is damaged"),
        (safetensors.numpy.save({"a": np.ones(2, ml_dtypes.float8_e5m2)}), "'a' has the dtype F8_E5M2"),
    ],
    ids=["lfs", "pickle", "html", "overflow", "rank", "huge", "tied", "float8"],
)
def test_a_wrong_file_is_named_for_what_it_is(contents, message, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(gc.FormatError, match=rf"model\.safetensors: .*{message}"):
        gc.load_weights(tmp_path)


def test_pytorchs_pickles_are_refused(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(gc.FormatError, match="pickle"):
            gc.load_weights(path)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"a": "gone.safetensors"}}', "missing: 'gone.safetensors'"),
        ('{"weight_map": {"z": "shard.safetensors"}}', "puts 'z' in shard.safetensors"),
        ('{"weight_map": {"a": "../outside.safetensors"}}', "leaves the model's folder"),
        ('{"weight_map": {"a": "..\\\\outside.safetensors"}}', "leaves the model's folder"),
        ('{"weight_map": {"a": "PARENT/outside.safetensors"}}', "leaves the model's folder"),
        ('{"weight_map": {"a": 1}}', "not a file name"),
        ('{"weight_map": {"a": "sha', "not valid JSON"),
        ("[]", "no 'weight_map'"),
        (LFS_POINTER.decode(), "Git LFS pointer"),
    ],
)
def test_a_wrong_index_names_the_cause_and_a_save_over_it_stays_inside(index, message, tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside.safetensors"
    gc.save_weights(OLD, outside)
    gc.save_weights(OLD, folder / "shard.safetensors")
    (folder / INDEX).write_text(index.replace("PARENT", str(tmp_path)))
    with pytest.raises(gc.FormatError, match=message):
        gc.load_weights(folder)
    gc.save_weights(NEW, folder, max_shard_size=32)
    assert_same(gc.load_weights(folder), NEW)
    assert_same(gc.load_weights(outside), OLD)


def test_a_link_leads_nowhere_but_to_the_hub_caches_blobs(tmp_path):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "revision"
    gc.save_weights(OLD, snapshot, max_shard_size=10**6)
    (shard,) = snapshot.glob("*.safetensors")
    data = shard.read_bytes()

    def load_through_link_to(place):
        (tmp_path / place).mkdir(exist_ok=True)
        (tmp_path / place / "blob").write_bytes(data)
        shard.unlink()
        shard.symlink_to(tmp_path / place / "blob")
        return gc.load_weights(snapshot)

    for blobs in ("models--a--b/blobs", "blobs"):
        assert_same(load_through_link_to(blobs), OLD)
    with pytest.raises(gc.FormatError, match="leaves the model's folder, by a link"):
        load_through_link_to("private")


def test_a_folder_that_is_incomplete_or_ambiguous_is_refused(tmp_path):
    gc.save_weights(OLD, tmp_path / "shards", max_shard_size=100)
    (tmp_path / "shards" / INDEX).unlink()
    with pytest.raises(gc.FormatError, match=r"index .* is missing"):
        gc.load_weights(tmp_path / "shards")
    for name in ("first", "second"):
        gc.save_weights(OLD, tmp_path / f"{name}.safetensors")
    with pytest.raises(gc.FormatError, match=r"first\.safetensors, second\.safetensors"):
        gc.load_weights(tmp_path)
    with pytest.raises(FileNotFoundError, match="third"):
        gc.load_weights(tmp_path / "third.safetensors")


@pytest.mark.parametrize(
    ("weights", "name", "limit", "message"),
    [
        (gc.nn.ReLU(), "w", None, r"state_dict\(\)"),
        ({1: np.ones(1)}, "w", None, "1 cannot be a name"),
        ({"__metadata__": np.ones(1)}, "w", None, "cannot be a name"),
        ({"\ud800": np.ones(1)}, "w", None, "cannot be a name"),
        ({"a": "text"}, "w", None, "'a': expected numbers"),
        (OLD, "w", "5GB", "number of bytes"),
        (OLD, "w.safetensors", 32, "shards go into a folder"),
        (OLD, INDEX, None, "names an index"),
    ],
)
def test_a_wrong_save_writes_nothing(weights, name, limit, message, tmp_path):
    with pytest.raises(gc.GraphcError, match=message):
        gc.save_weights(weights, tmp_path / name, max_shard_size=limit)
    assert not names_in(tmp_path)


@BOTH_LAYOUTS
def test_weights_beyond_the_free_memory_are_refused_by_name(limit, tmp_path, monkeypatch):
    gc.save_weights(OLD, tmp_path, max_shard_size=limit)
    monkeypatch.setattr(host_memory, "_UNASKED", 0)
    monkeypatch.setattr(host_memory._ledger, "room", 0)
    monkeypatch.setattr(host_memory, "available", lambda: (40, "here"))  # each shard's values would fit
    with pytest.raises(gc.LimitError, match=r"loading .*model\.safetensors.* needs .* but 40 are available"):
        gc.load_weights(tmp_path)


@pytest.mark.parametrize("room", [20, 100], ids=["less than the file", "less than twice the file"])
def test_weights_beyond_the_address_space_are_refused_by_name(room, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(with_header({"a": {"dtype": "U8", "shape": [2**26], "data_offsets": [0, 2**26]}}))
    os.truncate(path, path.stat().st_size + 2**26)
    script = f"""
import resource, sys, safetensors, graphc as gc
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + ({room} << 20),) * 2)
try:
    print(gc.load_weights(sys.argv[1])["a"].size)
except gc.LimitError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert said.startswith(f"loading {path} needs" if room < 64 else str(2**26))


def test_a_pipe_is_refused_without_waiting_for_its_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for load in (gc.load_weights, gc.load_checkpoint, gc.load):
        with pytest.raises(gc.UsageError, match="pipe is a pipe"):
            load(tmp_path / "pipe")
