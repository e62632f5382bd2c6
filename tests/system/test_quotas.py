"""A container's CPU quota bounds the default number of threads."""

import os

import pytest

import graphc as gc
from graphc.system import quotas


def version_1(folder, quota):
    group = f"sys/fs/cgroup/cpu/{folder}"
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


def version_2(folder, quota):
    return {f"sys/fs/cgroup/{folder}/cpu.max": f"{quota} 100000\n"}


@pytest.fixture
def host_of_64(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(quotas, "ROOT", tmp_path)
    quotas.cpu_quota.cache_clear()
    yield lay_out
    quotas.cpu_quota.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", version_2("", 200000), 2),
        ("0::/pod/job\n", version_2("pod/job", "max") | version_2("pod", 200000), 2),
        ("0::/pod/job\n", version_2("pod/job", 300000) | version_2("pod", 800000), 3),
        ("0::/\n", version_2("", 150000), 2),
        ("0::/\n", version_2("", 10000), 1),
        ("0::/\n", version_2("", 12800000), 64),
        ("0::/\n", version_2("", "max"), 64),
        ("4:cpu,cpuacct:/job\n0::/job\n", version_1("job", 200000) | version_1("", -1), 2),
        ("4:cpuacct,cpu:/docker/unseen\n", version_1("", 200000), 2),
        ("4:cpu:/\n3:cpuset:/job\n", version_1("job", 200000) | version_1("", -1), 64),
        (None, {}, 64),
    ],
)
def test_the_tightest_quota_of_the_processs_groups_counts(host_of_64, membership, files, cores):
    host_of_64(membership, files)
    assert quotas.usable_cores() == cores


def test_a_program_and_a_world_keep_to_the_quota(host_of_64):
    host_of_64("0::/\n", version_2("", 200000))
    x = gc.input("x", (512, 512))
    scratch = [gc.compile(x @ x, "cpu", threads=threads).memory().workspaces for threads in (None, 2, 64)]
    assert scratch[0] == scratch[1] < scratch[2]  # each thread has its own
    assert gc.distributed.World().threads == 2
