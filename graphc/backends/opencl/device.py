"""One OpenCL device."""

from __future__ import annotations

import os
import warnings

import pyopencl as cl

from graphc.backends.opencl.builders import Builders, builders_for
from graphc.backends.opencl.compiler import Compiler, Source
from graphc.backends.opencl.cuda.launcher import CudaLauncher
from graphc.backends.opencl.executable import Executable
from graphc.backends.opencl.hardware import GROUP, LOCAL_BYTES, Hardware, uuid_of
from graphc.backends.opencl.launcher import Launcher
from graphc.backends.opencl.memory import DeviceMemory
from graphc.backends.opencl.nvidia import MMA
from graphc.backends.opencl.nvidia.layouts import TensorCoreLayouts
from graphc.backends.opencl.plain import PlainLauncher
from graphc.backends.opencl.portable import WIDEST_ATTENTION
from graphc.backends.opencl.routines import RoutineBuilder
from graphc.backends.opencl.shutdown import claim_process
from graphc.backends.opencl.template import Setting
from graphc.backends.opencl.tiers import tiers_for
from graphc.errors import DeviceError
from graphc.ir import dtypes
from graphc.schedule.plan import Plan
from graphc.schedule.target import Layouts, Target
from graphc.tensors.storage import Memory

_PROBE = Source("probe", "kernel void probe(global int *out) { *out = 1; }\n")


def _launcher_for(context: cl.Context, hardware: Hardware) -> Launcher:
    names = ["cuda", "opencl"] if hardware.capability else ["opencl"]
    wanted = os.environ.get("GRAPHC_OPENCL_LAUNCHER")
    if wanted and wanted not in names:
        raise DeviceError(
            f"GRAPHC_OPENCL_LAUNCHER is {wanted!r}, but {hardware.name} has only {', '.join(names)}"
        )
    if (wanted or names[0]) == "cuda":
        try:
            return CudaLauncher(hardware, uuid_of(context.devices[0]))
        except DeviceError as error:
            if wanted:
                raise
            warnings.warn(f"launching through OpenCL, which is slower: {error}", RuntimeWarning, stacklevel=2)
    return PlainLauncher(context, hardware)


def target_for(hardware: Hardware) -> Target:
    layouts = TensorCoreLayouts() if MMA.suits(hardware) else Layouts()
    return Target(layouts, WIDEST_ATTENTION, hardware.has_float64)


class OpenCLDevice:
    """Opening one builds a kernel, since some drivers list a device and then fail every build."""

    def __init__(self, name: str, handle: cl.Device, hardware: Hardware) -> None:
        if hardware.group_size < GROUP or hardware.local_bytes < LOCAL_BYTES:
            raise DeviceError(
                f"{hardware.name} has work-groups of {hardware.group_size} with {hardware.local_bytes:,} "
                f"bytes of local memory, but graphc's kernels need {GROUP} and {LOCAL_BYTES:,}"
            )
        self.name, self.hardware = name, hardware
        self.target = target_for(hardware)
        context = cl.Context([handle])
        self.context, self.launcher = context, _launcher_for(context, hardware)
        self.compiler = Compiler(context, hardware, self.launcher, Builders(name, builders_for(hardware)))
        self.forced_tier = os.environ.get("GRAPHC_OPENCL_TIER")
        self.routines = RoutineBuilder(self.compiler, tiers_for(hardware, self.forced_tier))
        self.compiler.build([_PROBE])
        self._memory = DeviceMemory(self.launcher, hardware)
        self.memory: Memory = self._memory

    def build(self, plan: Plan) -> Executable:
        claim_process()
        if not self.hardware.has_float64:
            self._refuse_float64(plan)
        return Executable(
            plan,
            self._memory,
            self.hardware,
            lambda index_dtype: self.routines.build(
                plan, Setting(self.hardware, index_dtype, bool(self.forced_tier), self.launcher.replays)
            ),
        )

    def _refuse_float64(self, plan: Plan) -> None:
        for launch in plan.launches:
            if dtypes.float64 in (*launch.kernel.slots, *(node.dtype for node in launch.kernel.nodes)):
                place = launch.computes[-1].place if launch.computes else ""
                raise DeviceError(f"{self.hardware.name} has no float64; use float32, or device='cpu'{place}")
