"""Elementwise work: one vector for each work-item."""

from __future__ import annotations

from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.portable.vectors import Vectors, lanes_along
from graphc.backends.opencl.template import Lowering, Setting, Stage, Template
from graphc.schedule.kernels import Loops, Serial, extent, loads_in
from graphc.symbolic import Dim, at_most, ceil_div, linear_in, nominal

_SMALL = 4096  # so few elements gain more from further work-items than from wide accesses
_MOST_OPERATIONS = 512  # in all lanes together: longer code waits for arithmetic, not for memory
_SECTOR_BYTES = 32  # the least that a cache fetches
_SECTORS = 4  # in a cache line


def lower(kernel: Loops | Serial, setting: Setting) -> Lowering:
    is_small = at_most(extent(kernel.outer), _SMALL)
    lanes = 1 if is_small else lanes_along(kernel.roots, kernel.outer[-1])
    while lanes > 1 and lanes * len(kernel.nodes) > _MOST_OPERATIONS:
        lanes //= 2
    if not is_small and (turn := _turn(kernel)):
        return _in_patches(kernel, setting, lanes, *turn)
    vectors = Vectors(kernel.outer, lanes)

    def write(template: Template) -> None:
        with template.each_item(vectors.count) as number:
            vectors.at(template.scope.at_offset(kernel.inner, 0), number).store(kernel.stores)

    return Lowering.of_call(Stage(kernel, setting, write).over(ceil_div(vectors.count, GROUP)))


def _turn(kernel: Loops | Serial) -> tuple[Dim, int] | None:
    """An axis other than the last along which some access runs, and how many of its steps fill a sector."""
    *others, last = kernel.outer
    for load in loads_in(kernel.roots):
        near = _SECTOR_BYTES // load.dtype.itemsize
        for axis in others if linear_in(load["offset"], last) not in (0, 1) else ():
            if linear_in(load["offset"], axis) == 1 and nominal(axis.extent) >= near * _SECTORS:
                return axis, near
    return None


def _in_patches(kernel: Loops | Serial, setting: Setting, lanes: int, transposed: Dim, near: int) -> Lowering:
    """For transposes: a work-group takes a patch, so that accesses along either side use whole sectors."""
    vectors = Vectors(tuple(axis for axis in kernel.outer if axis != transposed), lanes)
    height = near * _SECTORS
    width = GROUP // height
    patches = ceil_div(vectors.count, width)

    def write(template: Template) -> None:
        k, scope = template.k, template.scope.at_offset(kernel.inner, 0)
        step = k.group // scope.size(patches) * height + k.item // (near * width) * near + k.item % near
        number = k.group % scope.size(patches) * width + k.item // near % width
        with k.when((step < scope.size(transposed.extent)) & (number < scope.size(vectors.count))):
            vectors.at(scope.at({transposed: step}), number).store(kernel.stores)

    return Lowering.of_call(Stage(kernel, setting, write).over(patches * ceil_div(transposed.extent, height)))
