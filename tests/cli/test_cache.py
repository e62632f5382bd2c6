"""The kernel cache on disk, and `graphc cache`."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import graphc as gc
from graphc.backends import disk_cache
from graphc.backends.llvm import jit

KEY = disk_cache.key_for("kernel")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GRAPHC_CACHE_MB", "1")
    return disk_cache.folder()


@pytest.fixture
def entry(folder):
    disk_cache.write(KEY, b"code")
    assert disk_cache.read(KEY) == b"code"
    return next(folder.glob(KEY + "*"))


def fill(count, read=None):
    for number in range(count):
        disk_cache.write(disk_cache.key_for(str(number)), bytes(20_000))
        if read:
            disk_cache.read(read)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.linux
def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        disk_cache.write(KEY, b"code")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


@pytest.mark.parametrize("mode", [0o620, 0o602])
@pytest.mark.linux
def test_an_entry_that_others_can_write_is_not_loaded_but_replaced(mode, entry):
    entry.chmod(mode)
    assert disk_cache.read(KEY) is None
    disk_cache.write(KEY, b"new")
    assert disk_cache.read(KEY) == b"new"


@pytest.mark.parametrize("fault", ["owner", "mode"])
@pytest.mark.linux
def test_a_folder_that_is_not_private_is_neither_read_nor_changed(fault, entry, folder, monkeypatch, command):
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod(0o777)
    before = entry.read_bytes()
    assert disk_cache.read(KEY) is None
    with pytest.warns(UserWarning, match="another user"):
        disk_cache.write(KEY, b"new")
    done = command("cache", "clear")
    assert done.code and "another user" in done.err and entry.read_bytes() == before


@pytest.mark.parametrize("impostor", ["link", "pipe", "folder", "renamed", "empty"])
@pytest.mark.linux
def test_what_only_has_an_entrys_name_is_a_miss(impostor, entry, tmp_path):
    moved = entry.rename(tmp_path / "moved")
    other = disk_cache.key_for("other")
    make = {
        "link": lambda: entry.symlink_to(moved),
        "pipe": lambda: os.mkfifo(entry),
        "folder": entry.mkdir,
        "renamed": lambda: moved.rename(entry.with_stem(other)),
        "empty": entry.touch,
    }
    make[impostor]()
    assert disk_cache.read(KEY) is disk_cache.read(other) is None


def test_it_stays_bounded_keeps_what_is_used_and_seldom_scans(entry, folder, monkeypatch):
    scans, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: scans.append(path) or listdir(path))
    fill(300, read=KEY)
    assert len(scans) < 30 and 600_000 < size_of(folder) <= 10**6
    assert disk_cache.read(KEY) == b"code" and disk_cache.read(disk_cache.key_for("0")) is None
    disk_cache.write(KEY, bytes(2 * 10**6))
    assert size_of(folder) <= 10**6


def test_writers_readers_and_clearing_may_all_meet(folder):
    def work(number):
        key, payload = disk_cache.key_for(str(number % 3)), bytes([number % 3]) * 90_000
        disk_cache.write(key, payload)
        if number % 50 == 0:
            disk_cache.clear()
        return disk_cache.read(key) in (payload, None), disk_cache.read(key) is not None

    with ThreadPoolExecutor(8) as pool:
        whole, hits = zip(*pool.map(work, range(300)))
    assert all(whole) and sum(hits) > 150 and not list(folder.glob("draft*"))


@pytest.mark.linux
def test_a_full_disk_and_a_kill_leave_the_old_entry(entry, folder):
    script = f"""
import os, resource, signal
from graphc.backends import disk_cache
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
disk_cache.write("{KEY}", bytes(9999))
assert len(os.listdir(disk_cache.folder())) == 2
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
disk_cache.write("{KEY}", bytes(9999))
"""
    assert subprocess.run([sys.executable, "-B", "-c", script]).returncode == -signal.SIGXFSZ
    assert disk_cache.read(KEY) == b"code" and list(folder.glob("draft*"))
    disk_cache.clear()
    assert not list(folder.iterdir())


def test_a_read_only_disk_still_gives_its_entries(entry, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(30, "Read-only file system")

    for name in ("utime", "replace", "mkdir", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    disk_cache.write(KEY, b"new")
    assert disk_cache.read(KEY) == b"code"


@pytest.mark.linux
def test_a_user_without_a_home_compiles_without_the_cache(command, monkeypatch, tmp_path):
    def unknown(uid):
        raise KeyError(uid)

    for name in ("HOME", "XDG_CACHE_HOME", "GRAPHC_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    monkeypatch.chdir(tmp_path)
    program = gc.compile(gc.arange(8301).sum(), "cpu")
    assert (program(), program.stats.compilations) == (8301 * 8300 // 2, 1)
    assert "no home folder; set GRAPHC_CACHE_DIR" in command("cache").err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("home", [None, "/dev/null/home"], ids=["no home", "a home that cannot be made"])
@pytest.mark.linux
def test_opencl_runs_without_a_folder_for_the_users_caches(home, tmp_path):
    script = """
import pwd, graphc as gc
pwd.getpwuid = {}.__getitem__
print(gc.arange(5).sum().numpy(device="opencl"))
"""
    kept = {
        name: os.environ[name] for name in os.environ.keys() - {"HOME", "XDG_CACHE_HOME", "GRAPHC_CACHE_DIR"}
    }
    environment = kept | {"POCL_CACHE_DIR": str(tmp_path)} | ({"HOME": home} if home else {})
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"10\n"


def test_another_processor_or_compiler_gets_code_of_its_own(monkeypatch):
    def is_compiled():
        jit._loaded.clear()
        return jit.load_text("define i32 @one() { ret i32 1 }", ["one"]).claim()

    monkeypatch.setattr(jit, "_loaded", {})
    assert [is_compiled(), is_compiled()] == [True, False]
    other = replace(jit.this_host(), cpu="generic", features="")
    for change in (
        (jit, "this_host", lambda: other),
        (gc, "__version__", "99"),
        (jit.llvmlite, "__version__", "99"),
    ):
        monkeypatch.setattr(*change)
        assert [is_compiled(), is_compiled()] == [True, False]


def test_the_command_shows_it_and_clears_only_what_is_its_own(entry, folder, command, tmp_path):
    entry.rename(folder / KEY)  # as release 0.1 named it
    fill(3)
    others = [folder / "notes.txt", folder / ("a" * 64), tmp_path / "model.onnx"]
    for path in others:
        path.write_text("mine")
    assert command("cache", "--json").json == {
        "ok": True,
        "folder": str(folder),
        "entries": 4,
        "bytes": 16 * 4096,
        "limit": 10**6,
    }
    assert "Removed 4 entries" in command("cache", "clear").out
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(others)


def test_a_cache_that_does_not_exist_is_empty_and_a_bad_limit_is_named(folder, command, monkeypatch):
    assert command("cache", "--clear", "--json").json["entries"] == 0 and not folder.exists()
    monkeypatch.setenv("GRAPHC_CACHE_MB", "1GB")
    assert "whole number of megabytes" in command("cache").err
