"""What a save does to whatever is already at its path."""

import itertools
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import graphc as gc
from graphc.report.profile import KernelTime, Profile
from tests.weights.saves import SAVES, WEIGHTS, assert_whole, contents, program

OLD_CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"
INDEX = "model.safetensors.index.json"
KINDS = ["weights", "checkpoint", "program"]
WRITERS = {kind: SAVES[kind] for kind in KINDS} | {
    "page": lambda path: program().explain(html=path),
    "trace": Profile([KernelTime(0, "Loops", "exp", 1.0, 2, 3)]).export_chrome_trace,
}


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


@pytest.fixture
def expected(write, tmp_path_factory):
    plain = tmp_path_factory.mktemp("plain") / "file"
    write(plain)
    return plain.read_bytes()


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["weights", "shards", "checkpoint"])), ids="-".join
)
def test_weights_and_a_checkpoint_share_a_folder(order, tmp_path):
    for count, kind in enumerate(order * 2, 1):
        SAVES[kind](f"{tmp_path}/new/")
        for earlier in order[:count]:
            assert_whole(earlier, tmp_path / "new")


def test_a_checkpoint_or_a_program_does_not_hide_a_folders_weights(tmp_path):
    gc.save_weights(WEIGHTS, tmp_path / "mine.safetensors")
    SAVES["checkpoint"](tmp_path / "epoch1.safetensors")
    SAVES["program"](tmp_path / "model.safetensors")
    assert_whole("weights", tmp_path)
    assert_whole("checkpoint", tmp_path)
    for kind in ("weights", "shards"):
        with pytest.raises(gc.UsageError, match="holds a saved program"):
            SAVES[kind](tmp_path)
    assert_whole("program", tmp_path / "model.safetensors")


@pytest.mark.parametrize("kind", ["weights", "shards", "checkpoint"])
def test_a_checkpoint_that_release_0_2_put_in_a_folder_lasts_until_the_next(kind, tmp_path):
    shutil.copy(OLD_CHECKPOINT, tmp_path / "model.safetensors")
    old = gc.load_checkpoint(tmp_path)
    SAVES[kind](tmp_path)
    assert_whole(kind, tmp_path)
    assert (gc.load_checkpoint(tmp_path) == old) == (kind != "checkpoint")


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, WRITERS)))
def test_a_file_gives_way_only_to_its_own_kind(first, second, tmp_path):
    SAVES[first](tmp_path / "run")
    before = (tmp_path / "run").stat().st_ino
    if first == second:
        WRITERS[second](tmp_path / "run")
    else:
        with pytest.raises(gc.UsageError, match=f"run holds .*{first}"):
            WRITERS[second](tmp_path / "run")
    assert ((tmp_path / "run").stat().st_ino != before) == (first == second)
    assert_whole(first, tmp_path / "run")


@pytest.mark.parametrize("kind", ["weights", "shards"])
def test_only_shards_that_nothing_else_needs_are_removed(kind, tmp_path):
    files = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "vision.safetensors"]
    for name in files:
        safetensors.numpy.save_file({name: np.ones(1)}, tmp_path / name)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict(zip(files, files))}))
    (tmp_path / f"text.{INDEX}").write_text(json.dumps({"weight_map": {files[0]: files[0]}}))
    SAVES[kind](tmp_path)
    assert [(tmp_path / name).exists() for name in files] == [True, False, True]
    assert_whole(kind, tmp_path)


def test_a_failed_save_of_the_same_shards_keeps_them(tmp_path, monkeypatch):
    SAVES["shards"](tmp_path)
    monkeypatch.setattr(Path, "write_bytes", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        SAVES["shards"](tmp_path)
    assert_whole("shards", tmp_path)


@pytest.mark.parametrize("old", ["weights", "shards"])
@pytest.mark.parametrize("new", ["weights", "shards"])
@pytest.mark.linux
def test_a_folder_of_links_to_another_model_leaves_that_model_alone(old, new, tmp_path):
    base, copy = tmp_path / "base", tmp_path / "copy"
    base.mkdir()
    gc.save_weights({"a": np.ones(2)}, base, max_shard_size=99 if old == "shards" else None)
    before = contents(base)
    shutil.copytree(base, copy, copy_function=os.symlink)
    SAVES[new](copy)
    assert_whole(new, copy)
    assert contents(base) == before


@pytest.mark.linux
def test_private_weights_stay_private_in_every_layout(tmp_path):
    gc.save_weights({"a": np.ones(2)}, tmp_path)
    (tmp_path / "model.safetensors").chmod(0o640)
    for kind in ("shards", "shards", "weights"):
        SAVES[kind](tmp_path)
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.linux
def test_a_links_target_is_written(exists, write, expected, tmp_path):
    target, link = tmp_path / "disk" / "target", tmp_path / "link"
    target.parent.mkdir()
    if exists:
        target.write_text("old")
    (tmp_path / "between").symlink_to("disk/target")
    link.symlink_to("between")
    write(link)
    assert link.readlink() == Path("between") and target.read_bytes() == expected


@pytest.mark.linux
def test_a_circle_of_links_is_refused(write, tmp_path):
    (tmp_path / "link").symlink_to("link")
    with pytest.raises(OSError, match="symbolic links"):
        write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()


@pytest.mark.linux
def test_permissions_and_owners_are_kept(write, tmp_path):
    path = tmp_path / "file"
    path.touch()
    path.chmod(0o604)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    os.chown(path, *owner)
    write(path)
    status = path.stat()
    assert status.st_size and (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (0o604, *owner)


@pytest.mark.linux
def test_a_named_pipe_gets_the_bytes(write, expected, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader, ThreadPoolExecutor() as pool:
        os.set_blocking(reader.fileno(), True)
        with pipe.open("wb"):  # so that the reader sees an end even if the save never opens the pipe
            received = pool.submit(reader.read)
            write(pipe)
        assert received.result() == expected
    assert pipe.is_fifo()


@pytest.mark.linux
def test_an_open_log_is_added_to(write, expected, tmp_path):
    """As in `--output /dev/stdout >> log`."""
    log, link = tmp_path / "log", tmp_path / "stdout"
    log.write_bytes(b"before")
    with log.open("ab") as stream:
        link.symlink_to(f"/dev/fd/{stream.fileno()}")
        write(link)
        stream.write(b"after")
    assert log.read_bytes() == b"before" + expected + b"after"


def test_a_page_in_a_folder_that_takes_no_new_file_is_written_in_place(tmp_path, monkeypatch):
    page = tmp_path / "page.html"
    page.touch()
    before = page.stat().st_ino
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # root may write anywhere
    WRITERS["page"](page)
    assert page.stat().st_ino == before and "<html" in page.read_text()
