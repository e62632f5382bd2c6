"""The cores and memory that this process may use. Containers limit both by control groups, version 1 or 2."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path("/")
# For each version of control groups: the files of a group's limit and use, and its statistics' prefix.
_GROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def _groups(controller: str) -> Iterator[tuple[int, Path]]:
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
    for version, group in _groups("cpu"):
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


def _field(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)))


def memory_headroom() -> Iterator[tuple[int, str]]:
    """For each limit, the bytes that are left under it, and a phrase that names it.

    Swap does not count as room, and files that are merely cached do. macOS and Windows compress or
    page out other processes on demand, so there the room is all of the machine's memory.
    """
    if sys.platform == "win32":
        from graphc.system.windows.pages import memory_limits

        yield from zip(memory_limits(), ("on this machine", "under Windows' commit limit"))
    if sys.platform == "darwin":
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "on this machine"
    with suppress(OSError):
        yield 1024 * _field(ROOT / "proc/meminfo", "MemAvailable"), "on this machine"
    for version, group in _groups("memory"):
        limit_file, usage_file, prefix = _GROUP_FILES[version]
        with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
            limit, used = (int((group / file).read_text()) for file in (limit_file, usage_file))
            cached = _field(group / "memory.stat", f"{prefix}(?:in)?active_file")
            yield limit - used + cached, f"under the control group's limit of {limit:,}"
