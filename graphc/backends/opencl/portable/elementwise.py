"""Elementwise work: one vector for each work-item."""

from __future__ import annotations

from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.portable.vectors import Vectors, lanes_along
from graphc.backends.opencl.template import Lowering, Setting, Template, groups_for
from graphc.schedule.kernels import Loops, extent
from graphc.symbolic import at_most

_SMALL = 4096  # so few elements gain more from further work-items than from wide accesses
_MOST_OPERATIONS = 512  # in all lanes together: longer code waits for arithmetic, not for memory


def lower(kernel: Loops, setting: Setting) -> Lowering:
    lanes = 1 if at_most(extent(kernel.outer), _SMALL) else lanes_along(kernel.roots, kernel.outer[-1])
    while lanes > 1 and lanes * len(kernel.nodes) > _MOST_OPERATIONS:
        lanes //= 2
    template, vectors = Template(kernel, setting), Vectors(kernel.outer, lanes)
    with template.each_item(vectors.count) as number:
        vectors.at(template.scope.at_offset(kernel.inner, 0), number).store(kernel.stores)
    stage = template.finish()
    return Lowering([stage], lambda sizes: [stage.over(groups_for(sizes(vectors.count), GROUP))])
