"""A scan's gradient is a scan the other way, and a branch's is a branch. Both work their bodies out again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from graphc.control.branches import branch
from graphc.control.loops import loop
from graphc.control.regions import Body, placeholder
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.control import BRANCH, HOST_CALL, Region, loop_parts, result_of, types_given
from graphc.ir.graph import Graph, replace, walk
from graphc.ir.host import HOST_FUNCTIONS
from graphc.ir.node import Node
from graphc.tensors import Tensor
from graphc.tensors.creation import zeros
from graphc.tensors.operands import wrap

# The gradients of some stand-ins, given those of some results. None where nothing flows.
Differentiate: TypeAlias = (
    "Callable[[Sequence[tuple[Node, Tensor]], Sequence[Node]], Sequence[Tensor | None]]"
)
Arriving: TypeAlias = "Mapping[tuple[str, int], Tensor]"  # by a result's kind and number


def _pulled_back(
    body: Body,
    region: Region,
    values: Sequence[Node],
    seeds: Mapping[int, Tensor],
    wanted: Sequence[int],
    differentiate: Differentiate,
) -> list[Tensor]:
    """The gradients of the `wanted` arguments, at these values, from those of the outputs in `seeds`."""
    # Stand-ins keep apart arguments that are one node, and keep the walks out of the graph around the body.
    actual = {
        placeholder(x.shape, x.dtype).node: x for x in (*values, *(seed.node for seed in seeds.values()))
    }
    stand_ins = list(actual)
    graph = region.inlined(stand_ins[: len(values)])
    body.made.update(walk(graph.roots))
    arriving = [(graph.outputs[at], wrap(seed)) for at, seed in zip(seeds, stand_ins[len(values) :])]
    parts = differentiate(arriving, [stand_ins[at] for at in wanted])
    found = [zeros(values[at].shape, values[at].dtype) if x is None else x for at, x in zip(wanted, parts)]
    roots = replace([*(x.node for x in found), *graph.sizes], actual)
    body.sizes += roots[len(found) :]
    return list(map(wrap, roots[: len(found)]))


def _of_branch(
    token: Node, arriving: Arriving, wanted: list[int], differentiate: Differentiate
) -> list[Tensor]:
    seeds, bodies = {number: gradient for (_, number), gradient in arriving.items()}, (Body(), Body())
    for body, region in zip(bodies, token["regions"]):
        with body:
            parts = _pulled_back(
                body, region, token.inputs[1:], seeds, [at - 1 for at in wanted], differentiate
            )
            body.results = [part.node for part in parts]
    return branch(wrap(token.inputs[0]), bodies)


def _of_scan(
    token: Node, arriving: Arriving, wanted: list[int], differentiate: Differentiate
) -> list[Tensor]:
    (region,), (constants, carries, sequences) = token["regions"], loop_parts(token, token.inputs)
    first_carry, first_row = len(constants), len(constants + carries)
    floats = [at for at, carry in enumerate(carries) if dtypes.is_inexact(carry.dtype)]
    summed, stacked = [at for at in wanted if at < first_carry], [at for at in wanted if at >= first_row]
    per_round = [key for key in arriving if key[0] != "final"]
    histories = [result_of(token, "history", at) for at in range(len(carries))]

    def step(body: Body, before: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        values = [*constants, *(row.node for row in rows[: len(carries + sequences)])]
        own = dict(zip(per_round, rows[len(carries + sequences) :]))
        seeds = dict(zip(floats, before))
        seeds |= {len(carries) + number: row for (kind, number), row in own.items() if kind == "stack"}
        sources = [first_carry + at for at in floats] + summed + stacked
        parts = _pulled_back(body, region, values, seeds, sources, differentiate)
        added = [own.get(("history", at)) for at in floats] + before[len(floats) :]
        return [x if more is None else more + x for x, more in zip(parts, added)], parts[len(added) :]

    starts = [arriving.get(("final", at), zeros(carries[at].shape, carries[at].dtype)) for at in floats]
    # A constant's gradient is a sum over the rounds, which 16 bits would round too often.
    starts += [zeros(constants[at].shape, dtypes.working(constants[at].dtype)) for at in summed]
    rows = [*map(wrap, histories + sequences), *(arriving[key] for key in per_round)]
    finals, stacks = loop(step, starts, rows, token["length"], not token["reverse"])
    found = dict(zip([first_carry + at for at in floats] + summed + stacked, finals + stacks))
    return [found[at] for at in wanted]


def as_scan(token: Node) -> Node:
    """A bounded while loop, as a scan over all its possible rounds, of which the last do nothing."""
    (region,), (constants, carries, _) = token["regions"], loop_parts(token, token.inputs)
    if token["most"] is None:
        raise UsageError(
            f"grad: a while_loop has a gradient only with max_steps=, a bound on its rounds{token.place}"
        )
    arguments = [placeholder(x.shape, x.dtype).node for x in (*constants, *carries)]
    going, before = wrap(arguments[len(constants)]), arguments[len(constants) :]
    bodies = Body(), Body()
    with bodies[0] as body:
        graph = region.inlined(arguments)
        body.made.update(walk(graph.roots))
        body.results, body.sizes = list(graph.outputs), list(graph.sizes)
    bodies[1].results = before
    after = tuple(x.node for x in branch(going, bodies))
    regions = (Region.over(arguments, Graph(after)),)
    return token.op(
        *token.inputs, **token.attributes | {"regions": regions, "length": token["most"], "most": None}
    )


def gradients_of_host_call(token: Node, arriving: Arriving) -> list[Tensor | None]:
    rule, numbers = HOST_FUNCTIONS[token["function"]].gradient, range(len(types_given(token)))
    assert rule, "only a function with a rule gives floats"
    results = [wrap(result_of(token, "final", at)) for at in numbers]
    return list(rule([arriving.get(("final", at)) for at in numbers], results, *map(wrap, token.inputs)))


def gradients_of(
    token: Node, arriving: Arriving, varying: Collection[Node], differentiate: Differentiate
) -> list[Tensor | None]:
    """One for each input of a loop, a branch or a host call."""
    if token.op is HOST_CALL:
        return gradients_of_host_call(token, arriving)
    wanted = [at for at, x in enumerate(token.inputs) if x in varying and dtypes.is_inexact(x.dtype)]
    if token.op is BRANCH:
        parts = _of_branch(token, arriving, wanted, differentiate)
    else:
        parts = _of_scan(
            as_scan(token) if token["length"] is None else token, arriving, wanted, differentiate
        )
    return list(map(dict(zip(wanted, parts)).get, range(len(token.inputs))))
