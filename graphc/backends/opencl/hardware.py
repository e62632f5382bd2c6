"""What a device reports about itself, and the limits that the portable kernels keep to."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import pyopencl as cl

from graphc.system.native import opencl_loader

# What every current GPU offers. Other devices are held to the same, so that they run what GPUs run.
GROUP = 256
WARP = 32  # NVIDIA's
LOCAL_BYTES = 32 << 10
ARGUMENT_BYTES = 1024
VECTOR_BYTES = 16  # the widest access that one work-item makes
_DEVICE_UUID = 0x106A


@dataclass(frozen=True)
class Hardware:
    name: str
    driver: str
    is_gpu: bool
    units: int  # compute units: each runs a few work-groups at once
    capability: tuple[int, int] | None  # NVIDIA's compute capability
    has_float64: bool
    rounds_correctly: bool  # in division and square root, if asked to
    memory_bytes: int
    buffer_bytes: int  # the largest single buffer
    buffer_alignment: int
    group_size: int
    local_bytes: int
    argument_bytes: int
    keeps_binaries: (
        bool  # the driver has a cache of its own, and compiles all over again if asked for a binary
    )

    @property
    def busy_items(self) -> int:
        """About how many work-items it takes to keep memory busy."""
        return self.units * 8 * GROUP

    @property
    def can_overlap(self) -> bool:
        """Whether a kernel of a CUDA graph can start before the one that it depends on has ended."""
        return (self.capability or (0, 0)) >= (9, 0)

    @property
    def build_options(self) -> list[str]:
        return [
            "-cl-std=CL1.2",
            "-w",  # NVIDIA's compiler counts its warnings on the user's stderr
            *["-DON_A_CPU"] * (not self.is_gpu),
            *["-DON_NVIDIA"] * (self.capability is not None),
            *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.rounds_correctly,
        ]


def uuid_of(device: cl.Device) -> bytes:
    """Zeros, where the driver does not say. pyopencl has no name for this query."""
    found, query = ctypes.create_string_buffer(16), opencl_loader(cl._cl.__file__).clGetDeviceInfo
    query(ctypes.c_void_p(device.int_ptr), _DEVICE_UUID, ctypes.c_size_t(len(found)), found, None)
    return found.raw


def hardware_of(device: cl.Device) -> Hardware:
    is_gpu = bool(device.type & cl.device_type.GPU)
    is_nvidia = "cl_nv_device_attribute_query" in device.extensions

    def limit(reported: int, of_a_gpu: int) -> int:
        return reported if is_gpu else min(reported, of_a_gpu)

    return Hardware(
        name=device.name.strip(),
        driver=f"{device.platform.version.strip()}, driver {device.driver_version}",
        is_gpu=is_gpu,
        units=device.max_compute_units,
        capability=(device.compute_capability_major_nv, device.compute_capability_minor_nv)
        if is_nvidia
        else None,
        has_float64="cl_khr_fp64" in device.extensions,
        rounds_correctly=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        memory_bytes=device.global_mem_size,
        buffer_bytes=device.max_mem_alloc_size,
        buffer_alignment=device.mem_base_addr_align // 8,
        group_size=limit(device.max_work_group_size, GROUP),
        local_bytes=limit(device.local_mem_size, LOCAL_BYTES),
        argument_bytes=limit(device.max_parameter_size, ARGUMENT_BYTES),
        keeps_binaries=device.platform.name == "Portable Computing Language",
    )
