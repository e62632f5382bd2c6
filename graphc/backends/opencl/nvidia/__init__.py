"""NVIDIA's tensor cores, through inline PTX: one product and one attention, over two engines."""

from __future__ import annotations

from functools import partial

from graphc.backends.opencl.nvidia import attention, decoding, product
from graphc.backends.opencl.nvidia.ampere import Ampere
from graphc.backends.opencl.nvidia.engine import Engine
from graphc.backends.opencl.nvidia.hopper import Hopper, for_sm_90a
from graphc.backends.opencl.nvidia.operands import precision_of
from graphc.backends.opencl.portable import PORTABLE
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Lowering, Setting, Tier
from graphc.schedule.kernels import Attention, Kernel, Product, extent
from graphc.symbolic import variables

_FEW_KEYS = (
    256  # up to here the decoding kernel serves even many queries, while it has a compute unit for each task
)


def _lower_attention(kernel: Attention, setting: Setting, engine: type[Engine]) -> Lowering | None:
    precision = precision_of(kernel.v, *(side for q, k, _ in kernel.pairs for side in (q, k)))
    tiled = precision and attention.in_tiles(kernel, setting, engine, precision)
    if precision is None or tiled is None:
        return None
    batch, queries, keys = map(extent, (kernel.batch, kernel.query, kernel.key))
    direct = decoding.Decoding(kernel, setting) if precision.parts == 1 and decoding.suits(kernel) else None
    few = Lowering(direct.stages, direct.calls) if direct else PORTABLE.lower(kernel, setting)
    assert few is not None

    def way(sizes: Sizes) -> Lowering:
        assert precision is not None and tiled is not None and few is not None
        if sizes.is_zero(batch * queries * keys):
            is_few = True
        elif direct:
            is_small = not (
                sizes.exceeds(keys, _FEW_KEYS) or sizes.exceeds(direct.tasks, setting.hardware.units)
            )
            is_few = is_small or not sizes.exceeds(queries, decoding.QUERIES)
        elif setting.is_forced or precision.parts == 1:
            is_few = not (setting.is_forced or sizes.exceeds(queries, product.FEWEST_ROWS - 1))
        else:
            products = batch * queries * keys * extent(kernel.depth)
            is_few = not (
                sizes.exceeds(queries, product.FEWEST_SPLIT_ROWS - 1)
                and sizes.exceeds(products, product.FEWEST_SPLIT_PRODUCTS - 1)
            )
        return few if is_few else tiled

    if not variables(batch, queries, keys):
        return None if way(Sizes()) is few and not direct else way(Sizes())
    return Lowering([*tiled.stages, *few.stages], lambda sizes: way(sizes).calls(sizes))


def _lower(engine: type[Engine], kernel: Kernel, setting: Setting) -> Lowering | None:
    if isinstance(kernel, Product):
        return product.lower(kernel, setting, engine)
    return _lower_attention(kernel, setting, engine) if isinstance(kernel, Attention) else None


WGMMA = Tier("wgmma", lambda hardware: hardware.capability == (9, 0), partial(_lower, Hopper), for_sm_90a)
MMA = Tier("mma", lambda hardware: (hardware.capability or (0, 0)) >= (8, 0), partial(_lower, Ampere))
