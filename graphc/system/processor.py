"""Features of the processor that only the operating system can report, or switch on."""

from __future__ import annotations

import ctypes
import sys

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_HWCAPS = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}  # HWCAP_ASIMDDP and HWCAP2_BF16
_APPLE_SETTINGS = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "bf16": b"hw.optional.arm.FEAT_BF16"}


def enable_amx() -> bool:
    """Whether that worked. Linux keeps the tile registers off until a process asks for them."""
    request = _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def _is_set(setting: bytes) -> bool:
    """One that this macOS does not know stays zero."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    ctypes.CDLL(None).sysctlbyname(setting, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(value.value)


def arm_dot_features() -> list[str]:
    """Those that the processor has, by LLVM's names. LLVM itself looks for them only on Windows."""
    if sys.platform == "darwin":
        return [name for name, setting in _APPLE_SETTINGS.items() if _is_set(setting)]
    if sys.platform != "linux":
        return []
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return [name for name, (entry, bit) in _ARM_HWCAPS.items() if getauxval(entry) >> bit & 1]
