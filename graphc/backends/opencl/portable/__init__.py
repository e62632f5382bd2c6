"""The portable tier: every family of kernel in plain OpenCL C 1.2, within the limits that all GPUs meet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.backends.opencl.portable import attention, elementwise, fourier, ordered, product, reduction
from graphc.backends.opencl.template import Lowering, Setting, Tier
from graphc.codegen.folds import fold_passes
from graphc.schedule.kernels import Attention, Fourier, Kernel, Loops, Product, Serial, Sort

WIDEST_ATTENTION = 1024


def _lower_loops(kernel: Loops, setting: Setting) -> Lowering:
    return (reduction.lower if fold_passes(kernel) else elementwise.lower)(kernel, setting)


_TEMPLATES: dict[type[Kernel], Callable[[Any, Setting], Lowering]] = {
    Loops: _lower_loops,
    Serial: ordered.lower_serial,
    Sort: ordered.lower_sort,
    Fourier: fourier.lower,
    Product: product.lower,
    Attention: attention.lower,
}

PORTABLE = Tier("portable", lambda _: True, lambda kernel, setting: _TEMPLATES[type(kernel)](kernel, setting))
