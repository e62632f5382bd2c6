"""One work-item for each row, or for each element of a product."""

from __future__ import annotations

from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.template import Lowering, Setting, Template
from graphc.codegen import serial
from graphc.codegen.folds import Accumulator, fold_passes
from graphc.ir import dtypes
from graphc.schedule.kernels import Loops, Product, Serial, Sort, extent


def lower_rows(kernel: Loops | Serial | Sort, setting: Setting) -> Lowering:
    template = Template(kernel, setting)
    k, rows = template.k, extent(kernel.outer)
    number = k.group * GROUP + k.item
    with k.when(number < template.scope.size(rows)):
        row = template.scope.at_offset(kernel.outer, number)
        if isinstance(kernel, Sort):
            serial.sort_row(row, kernel, number)
        elif isinstance(kernel, Serial):
            serial.run_in_order(row, kernel, dtypes.float32)
        else:
            for folds in fold_passes(kernel):
                totals = [Accumulator(k, fold, 1) for fold in folds]
                with serial.every_index(row, kernel.inner) as step:
                    for fold, total in zip(folds, totals):
                        total.add(step.value(fold.inputs[0]))
                row.known.update((fold, total.result()) for fold, total in zip(folds, totals))
            with serial.every_index(row, kernel.inner) as step:
                step.store([store for store in kernel.stores if not store.per_row])
            row.store([store for store in kernel.stores if store.per_row])
    stage = template.finish()
    return Lowering([stage], lambda sizes: [stage.over(-(-sizes(rows) // GROUP))])


def lower_product(kernel: Product, setting: Setting) -> Lowering:
    assert kernel.right is not None
    template, axes = Template(kernel, setting), kernel.batch + kernel.rows + kernel.columns
    k = template.k
    number = k.group * GROUP + k.item
    with k.when(number < template.scope.size(extent(axes))):
        element, total = template.scope.at_offset(axes, number), k.variable(k.constant(0, kernel.left.dtype))
        with serial.every_index(element, kernel.inner) as step:
            total.set(k.fma(step.value(kernel.left), step.value(kernel.right), total.get()))
        element.with_result(total.get()).store(kernel.stores)
    stage = template.finish()
    return Lowering([stage], lambda sizes: [stage.over(-(-sizes(extent(axes)) // GROUP))])
