"""`scan` and `while_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphc.control.branches import as_condition, check_functions
from graphc.control.prints import split_off_prints, with_prints
from graphc.control.regions import Body, note_absorbed, placeholder, with_effects
from graphc.control.trees import Tree, flattened
from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.control import LOOP, result_of
from graphc.ir.node import Node, recording
from graphc.ir.sources import constant
from graphc.symbolic import Requirement, Size
from graphc.tensors import random
from graphc.tensors.core import Tensor
from graphc.tensors.creation import iota
from graphc.tensors.operands import as_size, as_tensor, converted, fit, is_scalar, rebuilt, simplest, wrap

# From a round's carries and rows, the new carries and the values to stack. It may add to the body's sizes.
Step = Callable[[Body, list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Looped(NamedTuple):
    finals: list[Tensor]
    stacks: list[Tensor]


def loop(
    step: Step,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor] = (),
    length: Size | None = None,
    reverse: bool = False,
    most: Size | None = None,
) -> Looped:
    """The primitive, over flat lists that have been checked. `LOOP` says what the arguments mean."""
    before = [placeholder(x.shape, x.dtype) for x in carries]
    rows = [placeholder(x.shape[1:], x.dtype) for x in sequences]
    with Body() as body:
        after, stacked = step(body, before, rows)
    body.results = [x.node for x in (*after, *stacked)]
    carried = {x.node: start.node for x, start in zip(before, carries)}
    scanned = {x.node: sequence.node for x, sequence in zip(rows, sequences)}
    results = rebuilt(
        [*carries, *sequences, *after, *stacked, *body.prints],
        lambda: _closed(body, carried, scanned, length, reverse=reverse, most=most),
    )
    results = split_off_prints(results, len(after) + len(stacked))
    return Looped(results[: len(carries)], results[len(carries) :])


def _closed(
    body: Body, carried: dict[Node, Node], scanned: dict[Node, Node], length: Size | None, **attributes: Any
) -> list[Node]:
    """The finals, the stacks and what waits for any prints. The dicts go from placeholders to inputs."""
    given, stacked = len(carried), len(body.results) - len(carried)
    number = placeholder((), dtypes.int64)
    with body:
        if printed := body.take_prints():
            body.results.insert(given, printed)
            carried = carried | {placeholder((), dtypes.bool_).node: constant(False, dtypes.bool_)}
        count = len(carried)
        # What a layer's effects write, such as running statistics, is carried from round to round.
        written = body.take_effects()
        states = {leaf: placeholder(leaf.shape, leaf.dtype).node for leaf in written}
        body.results[count:count] = written.values()
        carried = carried | {state: leaf for leaf, state in states.items()}
        keys = {key: random.folded(wrap(key), number).node for key in body.random_keys()}
        if keys and length is None:
            body.results.insert(len(carried), (number + 1).node)
        if keys or states:
            body.swap(keys | states)
    if keys and length is None:
        carried[number.node] = converted(0, dtypes.int64, "loop").node
    elif keys and length is not None:
        scanned = scanned | {number.node: iota(length).node}
    constants = body.captures(own := [*carried, *scanned])
    token = LOOP(
        *constants,
        *carried.values(),
        *scanned.values(),
        regions=(body.region([*constants, *own], own),),
        constants=len(constants),
        carries=len(carried),
        length=length,
        **attributes,
    )
    note_absorbed(token, [body])
    finals = [result_of(token, "final", at) for at in range(count + len(states))]
    stacks = [result_of(token, "stack", at) for at in range(stacked)]
    return with_effects(finals[:given] + stacks + finals[given:count], dict(zip(written, finals[count:])))


class _Widened(Exception):
    """A carry that started as a Python number has met its dtype, and the body must be traced again."""


class _Carries:
    def __init__(self, op: str, init: Any) -> None:
        self._op, (self.tree, self._given) = op, flattened(init)
        self.starts = [as_tensor(value, op) for value in self._given]
        self._are_open = list(map(is_scalar, self._given))

    def checked(self, carry: Any) -> list[Tensor]:
        """What the body gave, as the next round's carries."""
        try:
            leaves = self.tree.leaves(carry, "the carry")
        except UsageError as error:
            raise UsageError(f"{self._op}: after a round {error}") from None
        starts = self.starts.copy()
        for at, (_, value) in enumerate(leaves):
            if (
                self._are_open[at]
                and isinstance(value, Tensor)
                and value.dtype != starts[at].dtype
                and (dtypes.is_inexact(value.dtype) or not dtypes.is_inexact(starts[at].dtype))
            ):
                self.starts[at], self._are_open[at] = (
                    converted(self._given[at], value.dtype, self._op),
                    False,
                )
        if any(old is not new for old, new in zip(starts, self.starts)):
            raise _Widened
        return [self._like(start, value, name) for start, (name, value) in zip(starts, leaves)]

    def _like(self, start: Tensor, value: Any, name: str) -> Tensor:
        takes_dtype = is_scalar(value) and (
            dtypes.is_inexact(start.dtype) or not isinstance(value, float | complex)
        )
        new = converted(value, start.dtype, self._op) if takes_dtype else as_tensor(value, self._op)
        complaint = f"{self._op}: {name} goes into a round as {start.dtype}{start.shape}, and comes out as "
        complaint += f"{new.dtype}{new.shape}"
        if new.dtype != start.dtype:
            raise DTypeError(complaint)
        return fit(new, start.shape, complaint)

    def settled(self, build: Callable[[], Looped]) -> Looped:
        while True:
            try:
                return build()
            except _Widened:
                continue


def _as_rounds(count: object, op: str, name: str) -> Size:
    size = as_size(count, op)
    Requirement(0, "<=", size, f"{op}: {name} cannot be negative, but it is {size}").is_open()
    return size


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Size | str | Tensor | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. It gives the last carry, and the stacked `y`s.

    `init`, `xs` and `y` are tensors, or nested tuples, lists and dicts of them, or None. `f` is called only
    to build the loop's body. The `length`, which `xs` also gives, may be a dynamic dim. With `reverse` the
    rows go last to first, and each `y` still stands beside its `x`.
    """
    check_functions("scan", f=f)
    carries, rows = _Carries("scan", init), Tree.of(xs)
    named = [(name, as_tensor(value, "scan")) for name, value in rows.leaves(xs, "xs")]
    if scalar := next((name for name, x in named if not x.ndim), None):
        raise ShapeError(f"scan: {scalar} has no axis to go along")
    lengths = [x.shape[0] for _, x in named] + (
        [] if length is None else [_as_rounds(length, "scan", "length")]
    )
    if not lengths:
        raise UsageError("scan: it needs xs or a length")
    count, complaint = simplest(lengths), f"scan: the lengths differ: {', '.join(map(str, lengths))}"
    sequences = [fit(x, (count, *x.shape[1:]), complaint) for _, x in named]
    if lengths[-1] != count:
        sequences.append(fit(iota(lengths[-1]), (count,), complaint))
    outputs: list[Tree] = []

    def step(body: Body, before: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pair = f(carries.tree.holding(before), rows.holding(row))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"scan: f must return a pair (carry, y), not {Tree.of(pair)}; y may be None")
        tree, ys = flattened(pair[1])
        outputs.append(tree)
        return carries.checked(pair[0]), [as_tensor(y, "scan") for y in ys]

    finals, stacks = carries.settled(lambda: loop(step, carries.starts, sequences, count, bool(reverse)))
    return carries.tree.holding(finals), outputs[-1].holding(stacks)


def while_loop(
    cond_fun: Callable[[Any], Any],
    body_fun: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: Size | None = None,
) -> Any:
    """Run `value = body_fun(value)` for as long as `cond_fun(value)` is true, and give the last value.

    `init` is a tensor, or nested tuples, lists and dicts of them. The loop also ends after `max_steps`
    rounds, if that is given. Only then does it have a gradient, which keeps the value of so many rounds.
    """
    check_functions("while_loop", cond_fun=cond_fun, body_fun=body_fun)
    carries = _Carries("while_loop", init)
    most = None if max_steps is None else _as_rounds(max_steps, "while_loop", "max_steps")

    def goes_on(values: Sequence[Tensor], rounds: Tensor) -> Tensor:
        going = as_condition(cond_fun(carries.tree.holding(values)), "while_loop", "what cond_fun gives")
        return going if most is None else going & (rounds < most)

    def step(body: Body, before: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        _, rounds, *values = before
        after = carries.checked(body_fun(carries.tree.holding(values)))
        return [goes_on(after, rounds + 1), rounds + 1, *after], []

    def build() -> Looped:
        zero = converted(0, dtypes.int64, "while_loop")
        with recording() as first_test:
            going = goes_on(carries.starts, zero)
        return loop(step, [*with_prints(first_test, [going]), zero, *carries.starts], most=most)

    return carries.tree.holding(carries.settled(build).finals[2:])
