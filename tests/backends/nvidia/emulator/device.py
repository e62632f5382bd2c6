"""A made-up H100: graphc's own device and CUDA launcher, over the emulated driver."""

import os
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from graphc import backends
from graphc.backends.opencl import compiler, routines
from graphc.backends.opencl import device as opencl
from graphc.backends.opencl.cuda import driver as cuda
from graphc.backends.opencl.hardware import Hardware

from .libcuda import Driver, Library
from .machine import Machine


def h100(units):
    return Hardware(
        name="emulated H100",
        driver="emulator",
        is_gpu=True,
        units=units,
        capability=(9, 0),
        has_float64=True,
        rounds_correctly=True,
        memory_bytes=2 << 30,
        buffer_bytes=2 << 30,
        buffer_alignment=512,
        group_size=1024,
        local_bytes=48 << 10,
        argument_bytes=4352,
        keeps_binaries=False,
    )


def _opened(hardware, driver, tier):
    with (
        mock.patch.object(opencl, "cl"),
        mock.patch.object(opencl, "build_processes_for", lambda hardware: 0),
        mock.patch.object(opencl, "uuid_of", lambda handle: bytes(16)),
        mock.patch.object(cuda, "open_library", lambda: Library(driver)),
        mock.patch.dict(os.environ, GRAPHC_OPENCL_TIER=tier, GRAPHC_OPENCL_LAUNCHER="cuda"),
    ):
        return opencl.OpenCLDevice("opencl", None, hardware)


class _Stages(dict):
    """By name. They are noted as they are lowered, since one whose binary is cached is never printed."""

    def __init__(self):
        self.unnamed = []

    def __missing__(self, name):
        while name not in self:
            stage = self.unnamed.pop()
            self[compiler.source_of(stage).name] = stage
        return self[name]


@contextmanager
def emulated(tier="wgmma", units=4, forced=True):
    """Inside, "opencl" is an emulated H100. If `forced`, the tier takes even work that others do faster.

    It gives the device, whose `emulated_driver` is the `libcuda.Driver`.
    """
    hardware, stages = h100(units), _Stages()
    lowered, built, open_named = routines._lowered, compiler.built, backends._open

    def noted(*arguments):
        if lowering := lowered(*arguments):
            stages.unnamed += lowering.stages
        return lowering

    def only_named(context, target, text):
        """A binary that has its kernels' names and no code."""
        if target.driver != hardware.driver:
            return built(context, target, text)
        entries = (f".entry {name}\n" for name in re.findall(r"^kernel\b.*\s+void (\w+)", text, re.MULTILINE))
        return SimpleNamespace(binaries=[f".version 8.5\n.target sm_90\n{''.join(entries)}".encode()])

    with mock.patch.object(routines, "_lowered", noted), mock.patch.object(compiler, "built", only_named):
        device = _opened(hardware, driver := Driver(Machine(units), stages), tier)
        device.emulated_driver, device.forced_tier = driver, tier if forced else None
        with mock.patch.object(
            backends, "_open", lambda name: device if name == "opencl" else open_named(name)
        ):
            yield device
