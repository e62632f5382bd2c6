"""One OpenCL device."""

from __future__ import annotations

import os

import pyopencl as cl

from graphc.backends.opencl.builders import Builders, builders_for
from graphc.backends.opencl.compiler import Compiler, Source
from graphc.backends.opencl.executable import Executable
from graphc.backends.opencl.hardware import GROUP, LOCAL_BYTES, Hardware
from graphc.backends.opencl.memory import DeviceMemory, claim_process
from graphc.backends.opencl.portable import WIDEST_ATTENTION
from graphc.backends.opencl.routines import RoutineBuilder
from graphc.backends.opencl.template import Setting
from graphc.backends.opencl.tiers import tiers_for
from graphc.errors import DeviceError
from graphc.ir import dtypes
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.tensors.storage import Memory

_PROBE = Source("probe", "kernel void probe(global int *out) { *out = 1; }\n")


class OpenCLDevice:
    """Opening one builds a kernel, since some drivers list a device and then fail every build."""

    def __init__(self, name: str, handle: cl.Device, hardware: Hardware) -> None:
        if hardware.group_size < GROUP or hardware.local_bytes < LOCAL_BYTES:
            raise DeviceError(
                f"{hardware.name} has work-groups of {hardware.group_size} with {hardware.local_bytes:,} "
                f"bytes of local memory, but graphc's kernels need {GROUP} and {LOCAL_BYTES:,}"
            )
        self.name, self.hardware = name, hardware
        self.target = Target(widest_attention=WIDEST_ATTENTION, has_float64=hardware.has_float64)
        context = cl.Context([handle])
        self.compiler = Compiler(context, hardware, Builders(name, builders_for(hardware)))
        self.forced_tier = os.environ.get("GRAPHC_OPENCL_TIER")
        self.routines = RoutineBuilder(self.compiler, tiers_for(hardware, self.forced_tier))
        self.compiler.build([_PROBE])
        self._memory = DeviceMemory(context, hardware)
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
                plan, Setting(self.hardware, index_dtype, bool(self.forced_tier))
            ),
        )

    def _refuse_float64(self, plan: Plan) -> None:
        for launch in plan.launches:
            if dtypes.float64 in (*launch.kernel.slots, *(node.dtype for node in launch.kernel.nodes)):
                place = launch.computes[-1].place if launch.computes else ""
                raise DeviceError(f"{self.hardware.name} has no float64; use float32, or device='cpu'{place}")
