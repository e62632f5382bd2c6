"""NVIDIA's tensor cores, through inline PTX: one product and one attention, over two engines."""

from __future__ import annotations

from functools import partial

from graphc.backends.opencl.nvidia import attention, product
from graphc.backends.opencl.nvidia.ampere import Ampere
from graphc.backends.opencl.nvidia.engine import Engine
from graphc.backends.opencl.nvidia.hopper import Hopper, for_sm_90a
from graphc.backends.opencl.nvidia.operands import precision_of
from graphc.backends.opencl.portable import PORTABLE
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Lowering, Setting, Tier
from graphc.schedule.kernels import Attention, Kernel, Product, extent
from graphc.symbolic import product as product_of
from graphc.symbolic import variables

# Below these the portable kernels win: a tile would be mostly padding, or splitting float32 operands would
# take longer than multiplying them.
_FEWEST_ROWS = 9
_FEWEST_SPLIT_PRODUCTS = 1 << 29


def _is_worthwhile(kernel: Product | Attention, setting: Setting, sizes: Sizes) -> bool:
    counts = {name: extent(axes) for name, axes in kernel.axis_groups.items()}
    is_empty = any(map(sizes.is_zero, counts.values()))
    if is_empty or setting.is_forced:
        return not is_empty
    sides = [counts[name] for name in (("rows", "columns") if isinstance(kernel, Product) else ("query",))]
    precision = precision_of(*(node for name, node in kernel.operands.items() if name != "score"))
    if precision is None or precision.parts == 1:
        return all(sizes.exceeds(side, _FEWEST_ROWS - 1) for side in sides)
    products = product_of(count for name, count in counts.items() if name not in ("width", "second_depth"))
    return all(sizes.exceeds(side, 63) for side in sides) and sizes.exceeds(
        products, _FEWEST_SPLIT_PRODUCTS - 1
    )


def _lower(engine: type[Engine], kernel: Kernel, setting: Setting) -> Lowering | None:
    if not isinstance(kernel, Product | Attention):
        return None
    is_static = not variables(*map(extent, kernel.axis_groups.values()))
    if is_static and not _is_worthwhile(kernel, setting, Sizes()):
        return None
    tuned = (
        product.lower(kernel, setting, engine)
        if isinstance(kernel, Product)
        else attention.lower(kernel, setting, engine)
    )
    if tuned is None or is_static:
        return tuned
    plain = PORTABLE.lower(kernel, setting)
    assert plain is not None
    return Lowering(
        [*tuned.stages, *plain.stages],
        lambda sizes: (tuned if _is_worthwhile(kernel, setting, sizes) else plain).calls(sizes),
    )


WGMMA = Tier("wgmma", lambda hardware: hardware.capability == (9, 0), partial(_lower, Hopper), for_sm_90a)
MMA = Tier("mma", lambda hardware: (hardware.capability or (0, 0)) >= (8, 0), partial(_lower, Ampere))
