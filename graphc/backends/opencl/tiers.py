"""The sets of kernel templates, best first. Each kernel goes to the first that takes it."""

from __future__ import annotations

from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.nvidia import MMA, WGMMA
from graphc.backends.opencl.portable import PORTABLE
from graphc.backends.opencl.template import Tier
from graphc.errors import DeviceError

TIERS = [WGMMA, MMA, PORTABLE]


def tiers_for(hardware: Hardware, forced: str | None = None) -> list[Tier]:
    """Those that suit the hardware, from the `forced` one on."""
    tiers = [tier for tier in TIERS if tier.suits(hardware)]
    names = [tier.name for tier in tiers]
    forced = forced or names[0]
    if forced not in names:
        raise DeviceError(
            f"GRAPHC_OPENCL_TIER is {forced!r}, but the tiers of {hardware.name} are {', '.join(names)}"
        )
    return tiers[names.index(forced) :]
