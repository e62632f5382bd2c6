"""The portable tier: every family of kernel in plain OpenCL C 1.2, within the limits that all GPUs meet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.backends.opencl.portable import plain
from graphc.backends.opencl.template import Lowering, Setting, Tier
from graphc.schedule.kernels import Kernel, Loops, Product, Serial, Sort

WIDEST_ATTENTION = 0

_TEMPLATES: dict[type[Kernel], Callable[[Any, Setting], Lowering]] = {
    Loops: plain.lower_rows,
    Serial: plain.lower_rows,
    Sort: plain.lower_rows,
    Product: plain.lower_product,
}

PORTABLE = Tier("portable", lambda _: True, lambda kernel, setting: _TEMPLATES[type(kernel)](kernel, setting))
