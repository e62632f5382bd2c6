"""Matrix products on tensor cores: which kernels are built for one, and which of them runs at given sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from graphc.backends.opencl.nvidia import epilogue, gemv, ptx, tiling
from graphc.backends.opencl.nvidia.engine import PANEL, Engine
from graphc.backends.opencl.nvidia.gemm import Gemm
from graphc.backends.opencl.nvidia.hopper import MAP_BYTES
from graphc.backends.opencl.nvidia.operands import (
    HALF_LINE,
    MOST_BATCH_AXES,
    Operand,
    Precision,
    Staging,
    precision_of,
)
from graphc.backends.opencl.nvidia.runs import CHUNK, runs_along
from graphc.backends.opencl.nvidia.tiling import Choice, Problem, Tiling
from graphc.backends.opencl.portable import PORTABLE
from graphc.backends.opencl.portable.split_sums import SplitSums
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Workspace
from graphc.ir import dtypes
from graphc.ir.elementwise import Elementwise
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, Product, extent, loads_in
from graphc.symbolic import Size, at_most, ceil_div, product, variables

# Lines that straddle cache lines load at half the rate, so an operand that many tiles read is aligned first.
_FEW_READS = 3072
# Below these the portable kernels win: a tile would be mostly padding, or splitting float32 operands would
# take longer than multiplying them.
FEWEST_ROWS, FEWEST_SPLIT_ROWS, FEWEST_SPLIT_PRODUCTS = 9, 64, 1 << 29
_FEW_PRODUCTS = 1 << 26  # up to here a GEMV serves even many rows, since it starts sooner
_LIGHT_WORK, _SUMS_BESIDE_WORK = 3, 128  # more work on the results needs registers of its own
_SIZE_BITS = 4  # the cost model sees this many of a size's leading bits


def _operand(kernel: Product, value: Node, own: Axes, precision: Precision) -> Operand:
    """Tensor cores read a 16-bit tile either way round, so its lines follow the operand's memory."""
    is_across = precision.halves == 1 and runs_along(value, own) > runs_along(value, kernel.inner)
    lines, elements = (kernel.inner, own) if is_across else (own, kernel.inner)
    other = kernel.columns if own is kernel.rows else kernel.rows
    is_reread = not at_most(extent(other), _FEW_READS) and not at_most(extent(elements), PANEL)
    alignment = HALF_LINE if is_reread else CHUNK
    return Operand.of(value, precision, kernel.batch, lines, elements, alignment, may_gather=True)


def _work_on_results(kernel: Product) -> float:
    """Relative to only storing them."""
    nodes = walk([store.value for store in kernel.stores])
    loads = [load for load in loads_in(nodes) if not variables(load["offset"]).isdisjoint(kernel.rows)]
    arithmetic = sum(node.op.cost for node in nodes if isinstance(node.op, Elementwise))
    stored = sum(store.value.dtype.itemsize for store in kernel.stores)
    return (stored + sum(load.dtype.itemsize for load in loads)) / 2 + arithmetic / 12


def _fixed_factor(size: Size) -> int:
    return size if isinstance(size, int) else math.gcd(*(factor for _, factor in size.terms))


class _Tiled:
    def __init__(self, kernel: Product, setting: Setting, engine: type[Engine], precision: Precision) -> None:
        assert kernel.right is not None
        self._units = setting.hardware.units
        self._extents = [extent(axes) for axes in (kernel.batch, kernel.rows, kernel.inner, kernel.columns)]
        self._extents[2] *= precision.halves
        self.operands = [
            _operand(kernel, kernel.left, kernel.rows, precision),
            _operand(kernel, kernel.right, kernel.columns, precision),
        ]
        left, right = (operand.straddles for operand in self.operands)
        self._costs = tiling.Costs(
            self._units, _work_on_results(kernel), (left, right), self.operands[1].lines == kernel.inner
        )
        if precision.parts > 1 or not engine.is_asynchronous:
            self._candidates = [
                Tiling(128, 64 if precision.parts > 1 and not engine.is_asynchronous else 128)
            ]
        else:
            self._candidates = [x for x in tiling.HOPPER_TILINGS if self._allows(x, setting)]
        self._tuned = {
            Problem(*problem): Choice(Tiling(*shape), parts) for problem, (shape, parts) in setting.tuned
        }
        fixed = [size if isinstance(size, int) else None for size in self._extents]
        problems = tiling.samples(fixed, list(map(_fixed_factor, self._extents)))
        self._tilings = tiling.worth_building(self._candidates, problems, self._costs)
        expected = [tiling.best(self._tilings, problem, self._costs) for problem in problems]
        expected += self._tuned.values()
        self._splitting = {shape for shape, parts in expected if parts > 1}
        self._choose = lru_cache(maxsize=256)(self._best)

        self._split = SplitSums(kernel, lambda sizes: self._choose(self.problem(sizes)).parts)
        maps = Workspace(dtypes.uint8, 2 * self._units * len(self.operands) * MAP_BYTES, is_private=True)
        self._staging = Staging(kernel, setting, self.operands, maps, self._split.workspace)
        self._gemms = {
            shape: Stage(
                kernel,
                setting,
                partial(
                    Gemm,
                    kernel,
                    engine,
                    precision,
                    self.operands,
                    shape,
                    self._split if shape in self._splitting else None,
                ),
                ptx.WARP_GROUP * (shape.groups + 1),
                self._staging.workspaces,
                shape.cluster,
                starts_early=True,
                shrinks_cache=True,
            )
            for shape in (*self._tilings, *(choice.tiling for choice in self._tuned.values()))
        }
        self._joining = self._split.joining(setting, self._staging.workspaces)
        self.stages = [*self._staging.stages, *self._gemms.values()]
        if self._splitting or not at_most(1, self._extents[2]):
            self.stages.append(self._joining)

    def _allows(self, shape: Tiling, setting: Setting) -> bool:
        left, right = (operand.gathered for operand in self.operands)
        if shape.cluster > (self._units if setting.is_replayed else 1):
            return False
        if (left and shape.abreast > 1) or (right and shape.stacked > 1):
            return False
        return self._costs.work <= _LIGHT_WORK or shape.sums <= _SUMS_BESIDE_WORK

    def problem(self, sizes: Sizes) -> Problem:
        return Problem(*(sizes.about(size, _SIZE_BITS) for size in self._extents))

    def options(self, sizes: Sizes) -> list[tuple[Problem, Choice]]:
        """What `graphc tune` may try, the likeliest first."""
        problem = self.problem(sizes)
        cost = partial(tiling.cycles, problem=problem, costs=self._costs)
        return [
            (problem, choice)
            for choice in sorted(tiling.choices(self._candidates, problem, self._units), key=cost)
        ]

    def _best(self, problem: Problem) -> Choice:
        if not problem.inner:
            return Choice(self._tilings[0])
        built = (
            x
            for x in tiling.choices(self._tilings, problem, self._units)
            if x.parts == 1 or x.tiling in self._splitting
        )
        return self._tuned.get(problem) or min(built, key=lambda x: tiling.cycles(x, problem, self._costs))

    def calls(self, sizes: Sizes) -> list[Call]:
        if sizes.is_zero(self._extents[2]):
            return [self._split.join(self._joining, 0)]
        problem = self.problem(sizes)
        shape, parts = self._choose(problem)
        most = self._units * shape.residents // shape.cluster * shape.cluster
        steps = ceil_div(ceil_div(self._extents[2], PANEL), parts)
        gemm = self._gemms[shape].over(min(most, problem.tiles(shape) * parts), parts, steps)
        return [*self._staging.calls(sizes), gemm, *[self._split.join(self._joining, parts)] * (parts > 1)]


class _Product:
    """The sizes choose among a GEMV, tiles, and the portable kernels."""

    def __init__(self, kernel: Product, setting: Setting, engine: type[Engine], precision: Precision) -> None:
        self._setting, self._precision, self._tiled = (
            setting,
            precision,
            _Tiled(kernel, setting, engine, precision),
        )
        self._sides = extent(kernel.rows), extent(kernel.columns)
        self._products = product(map(extent, kernel.axis_groups.values()))
        self._results = extent(kernel.batch + kernel.rows + kernel.columns)
        thin = kernel.transposed if at_most(self._sides[1], gemv.SIDE) else kernel
        self._thin_side, self._gemv = extent(thin.rows), None
        # With few columns too, a GEMV or tiles would leave most of the device idle.
        is_wide = precision.is_half and at_most(PANEL, extent(thin.columns))
        if is_wide and not self._outgrows_gemv(lambda size, limit: _fixed_factor(size) > limit):
            self._gemv = gemv.gemv_for(thin, setting)
        wide_operand = self._tiled.operands[thin is kernel]
        is_always_worthwhile = setting.is_forced or (
            is_wide and (self._gemv or not wide_operand.may_be_staged)
        )
        if precision.is_half and all(_fixed_factor(side) >= FEWEST_ROWS for side in self._sides):
            is_always_worthwhile = True
        self._portable = None if is_always_worthwhile else PORTABLE.lower(kernel, setting)

    def _outgrows_gemv(self, exceeds: Callable[[Size, int], bool]) -> bool:
        few_results = 2 * self._setting.hardware.units * gemv.SIDE**2
        is_large = exceeds(self._products, _FEW_PRODUCTS) or exceeds(self._results, few_results)
        return is_large and exceeds(self._thin_side, gemv.SIDE)

    def _way(self, sizes: Sizes) -> _Tiled | gemv.Gemv | Lowering:
        if self._gemv and not self._outgrows_gemv(sizes.exceeds):
            return self._gemv
        if self._portable is None:
            return self._tiled
        rows, products = (
            (FEWEST_ROWS, 1) if self._precision.is_half else (FEWEST_SPLIT_ROWS, FEWEST_SPLIT_PRODUCTS)
        )
        is_large = all(sizes.exceeds(side, rows - 1) for side in self._sides) and sizes.exceeds(
            self._products, products - 1
        )
        return self._tiled if is_large else self._portable

    def calls(self, sizes: Sizes) -> Sequence[Call]:
        return [] if sizes.is_zero(self._results) else self._way(sizes).calls(sizes)

    def options(self, sizes: Sizes) -> Sequence[tuple[Problem, Choice]]:
        is_tiled = not sizes.is_zero(self._products) and self._way(sizes) is self._tiled
        return self._tiled.options(sizes) if is_tiled else []

    def lowering(self) -> Lowering | None:
        if variables(self._products, *self._sides):
            ways = [way for way in (self._tiled, self._gemv, self._portable) if way]
        elif (ways := [self._way(Sizes())]) == [self._portable]:
            return None
        return Lowering([stage for way in ways for stage in way.stages], self.calls, self.options)


def lower(kernel: Product, setting: Setting, engine: type[Engine]) -> Lowering | None:
    if (
        kernel.right is None
        or len(kernel.batch) > MOST_BATCH_AXES
        or not epilogue.has_vector_columns(kernel.columns)
    ):
        return None
    precision = precision_of(kernel.left, kernel.right, allows_tf32=kernel.allows_tf32)
    if precision is None or any(extent(axes) == 0 for axes in kernel.axis_groups.values()):
        return None
    return _Product(kernel, setting, engine, precision).lowering()
