"""Split-K: a product whose sum is shared among work-groups, which would otherwise have nothing to do.

Each part leaves its sums in a workspace. A second stage adds them in order, and does the kernel's own stores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.portable.vectors import unpadded
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Setting, Stage, Template, Workspace, workspace_store
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.schedule.kernels import RESULT, Product, extent, flat_index
from graphc.symbolic import Size, ceil_div, round_up

_LANES = 4


class SplitSums:
    """A split stage has `workspace` as its last."""

    def __init__(self, kernel: Product, parts_at: Callable[[Sizes], int]) -> None:
        """`parts_at` may give more than there are. It gives 1 where the sum is not split."""
        self._kernel, self._rows, dtype = kernel, kernel.batch + kernel.rows, kernel.left.dtype
        self._vectors = unpadded(kernel.columns, _LANES)
        self.row_length = round_up(extent(kernel.columns), _LANES)
        self._part_length = extent(self._rows) * self.row_length
        self.workspace = Workspace(
            dtype, lambda sizes: parts * self._part_length if (parts := parts_at(sizes)) > 1 else 0
        )
        offset = flat_index(self._rows) * self.row_length + flat_index(kernel.columns)
        self.store = workspace_store(kernel, offset, RESULT(shape=(), dtype=dtype))

    def of_part(self, scope: Scope, template: Template, part: Value) -> Scope:
        """The scope in which `store` goes to this part's sums."""
        return scope.with_buffer(
            scope.k.advance(template.workspaces[-1], part * scope.size(self._part_length))
        )

    def joining(self, setting: Setting, workspaces: Sequence[Workspace]) -> Stage:
        return Stage(self._kernel, setting, self._join, workspaces=workspaces)

    def _join(self, template: Template) -> None:
        k, parts, vectors = template.k, template.argument(), self._vectors
        in_a_row = template.scope.size(vectors.count)
        with template.each_item(extent(self._rows) * vectors.count) as number:
            scope = vectors.at(template.scope.at_offset(self._rows, number // in_a_row), number % in_a_row)
            scope.hoist(store.value for store in self._kernel.stores)
            total = k.variable(k.constant(0, self.store.value.dtype, vectors.lanes))
            with k.unrolled(0, parts, times=4) as part:
                total.set(total.get() + self.of_part(scope, template, part).spread(self.store.place))
            scope.with_result(total.get()).store(self._kernel.stores)

    def join(self, stage: Stage, parts: Size) -> Call:
        return stage.over(ceil_div(extent(self._rows) * self._vectors.count, GROUP), parts)
