"""Loops, branches, assertions, and numbers that are read from tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.control import cond, scan, while_loop
from graphc.ir import dtypes
from graphc.pytorch.examples import formula_of
from graphc.pytorch.ops.arguments import asserted, typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.tensors import Tensor, creation
from graphc.tensors.operands import cast


@lowers("_local_scalar_dense", "item", "prims.item")
def item(x: Tensor) -> Tensor:
    kind = (
        dtypes.float64
        if dtypes.is_float(x.dtype)
        else dtypes.bool_
        if x.dtype == dtypes.bool_
        else dtypes.int64
    )
    return cast(x.reshape(()), kind)


@lowers("_assert_async", "_functional_assert_async")
def assert_tensor(truth: Tensor, message: str = "an assertion failed", *token: Any, call: Call) -> Tensor:
    asserted(call, truth, message)
    return creation.zeros(())


@lowers("_assert_scalar")
def assert_number(truth: Any, message: str, *, call: Call) -> None:
    fact, interpreter = call.argument(0), call.interpreter
    interpreter.witness = interpreter.symbols.required(interpreter.witness, formula_of(fact), message)


@lowers("higher_order.cond")
def branch(truth: Any, if_true: Any, if_false: Any, operands: Sequence[Any], *, call: Call) -> Any:
    body = call.interpreter.body
    chosen = typed(truth, dtypes.bool_).reshape(())
    return cond(chosen, lambda: body(if_true, operands), lambda: body(if_false, operands))


@lowers("higher_order.while_loop")
def loop(goes_on: Any, step: Any, carries: Sequence[Any], constants: Sequence[Any], *, call: Call) -> Any:
    body = call.interpreter.body
    return while_loop(
        lambda now: body(goes_on, [*now, *constants])[0].reshape(()),
        lambda now: body(step, [*now, *constants]),
        [x if isinstance(x, Tensor) else typed(x, dtypes.int64) for x in carries],
    )


@lowers("higher_order.scan")
def scanned(
    step: Any, carries: Sequence[Any], rows: Sequence[Any], constants: Sequence[Any], *, call: Call
) -> Any:
    def advance(now: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = call.interpreter.body(step, [*now, *row, *constants])
        return results[: len(now)], results[len(now) :]

    last, stacked = scan(advance, list(carries), list(rows))
    return [*last, *stacked]


lower_all(
    {
        # Tracing has checked these, or has added assertions that do.
        "_assert_tensor_metadata": lambda *ignored: None,
        "sym_constrain_range sym_constrain_range_for_size": lambda size, *, min, max: None,
        "higher_order.map_impl": lambda step, rows, constants, *, call: scanned(
            step, [], rows, constants, call=call
        ),
    }
)
