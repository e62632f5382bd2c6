"""What Linux's control groups, of version 1 or 2, allow this process. Containers set their limits there."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path("/")


def groups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of the process's group, and of each group above it, whose limits hold too.

    A container sees its own group as the top one, so the folders below that need not exist.
    """
    try:
        lines = (ROOT / "proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        return
    for controllers, name in re.findall(r"^\d+:([^:]*):/(.*)", lines, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            # Where controllers share a mount, as "cpu,cpuacct" do, each one's name is a link to it.
            version, mount = (1, f"sys/fs/cgroup/{controller}") if controllers else (2, "sys/fs/cgroup")
            for group in (Path(name), *Path(name).parents):
                yield version, ROOT / mount / group


@cache
def cpu_quota() -> int | None:
    """How many cores' worth of time the process may take, rounded up; None for no limit."""
    quotas = []
    for version, group in groups("cpu"):
        with suppress(OSError, ValueError):  # it is not mounted here, or its quota is "max"
            files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for file in files for word in (group / file).read_text().split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def allowed_cores() -> set[int]:
    """Those that the process may be scheduled on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """More threads than this would only take time from each other."""
    cores = len(allowed_cores())
    return min(cores, cpu_quota() or cores)
