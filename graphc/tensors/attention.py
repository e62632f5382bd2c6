"""Scaled dot-product attention, as one op that back ends run without holding the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graphc.errors import DTypeError, ShapeError
from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import CHECK_INDEX, SOFTMAX_WEIGHT, Elementwise
from graphc.ir.forms import Saved, Signature, at_least
from graphc.ir.gradients import Gradients
from graphc.ir.graph import replace, transform, walk
from graphc.ir.node import Node, Op, Type
from graphc.ir.sources import CONSTANT, PARAMETER
from graphc.ir.structured import MAX
from graphc.symbolic import Shape, Size
from graphc.tensors import maths, shapes
from graphc.tensors.creation import full, iota
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Operand,
    apply,
    as_tensor,
    cast,
    common_shape,
    composite,
    fit,
    is_scalar,
    number_or_node,
    promoted,
    require,
    scalar,
    simplest,
    stretch,
    widen,
    wrap,
)
from graphc.tensors.products import contract
from graphc.tensors.reductions import reduce

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor

_MODIFIER_STEPS = 256  # the most that a file may hold


def parameter(number: int, dtype: DType) -> Tensor:
    """An argument of a score modifier: 0 is the score, and the others are attention's extra inputs."""
    return wrap(PARAMETER(number=number, shape=(), dtype=dtype))


def modified(modifier: Node, arguments: list[Tensor]) -> Tensor:
    """The scalar function `modifier`, applied to whole tensors."""
    lifted: dict[Node, Node] = {}
    for node in walk([modifier]):
        if node.op is PARAMETER:
            lifted[node] = arguments[node["number"]].node
        elif node.op is CONSTANT:
            lifted[node] = stretch(wrap(node), arguments[0].shape, "").node
        else:
            lifted[node] = node.op(*(lifted[source] for source in node.inputs), **node.attributes)
    return wrap(lifted[modifier])


def _product(left: Tensor, right: Tensor) -> Tensor:
    return contract(widen(left), widen(right), batch=left.ndim - 2, inner=1)


def _causally(scores: Tensor, hidden: float, turned: bool = False) -> Tensor:
    queries, keys = scores.shape[-2:]
    diagonal = iota(queries)[:, None] + (keys - queries)
    return maths.where(iota(keys) >= diagonal if turned else iota(keys) <= diagonal, scores, hidden)


def _softmax_parts(
    q: Tensor, k: Tensor, *extras: Tensor, modifier: Node, causal: bool, zero_if_masked: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest score, the exponentials below it, and their total."""
    scores = modified(modifier, [_product(q, k.mT), *extras])
    scores = _causally(scores, -math.inf) if causal else scores
    top = maths.without_gradient(reduce(MAX, scores, -1, True))
    top = maths.where(top == -math.inf, 0, top)
    weights = maths.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return top, weights, maths.where(total == 0, 1, total) if zero_if_masked else total


def _check_scores(pairs: Sequence[tuple[Node, Node]], extras: Sequence[Node], modifier: Node) -> None:
    """`modifier` is a scalar function of each pair's product, and of `extras`."""
    q, k = pairs[0]
    checks.floats(q)
    checks.has_axes(q, 2)
    checks.has_axes(k, 2)
    batch, queries, keys, working = q.shape[:-2], q.shape[-2], k.shape[-2], dtypes.working(q.dtype)
    for left, right in pairs:
        wanted = [((*batch, rows, *left.shape[-1:]), q.dtype) for rows in (queries, keys)]
        checks.expect(
            [(side.shape, side.dtype) for side in (left, right)] == wanted, "its queries and keys differ"
        )
    checks.expect(
        all(extra.shape == (*batch, queries, keys) for extra in extras), "a mask does not fit its scores"
    )
    arguments = dict(enumerate([working] * len(pairs) + [extra.dtype for extra in extras]))
    steps = walk([modifier])
    checks.expect(len(steps) <= _MODIFIER_STEPS and modifier.dtype == working, "its modifier gives no score")
    for step in steps:
        if step.op is PARAMETER:
            checks.expect(
                arguments.get(step["number"]) == step.dtype, "its modifier takes what it is not given"
            )
        else:
            is_plain = isinstance(step.op, Elementwise) and step.op is not CHECK_INDEX
            checks.expect(is_plain or step.op is CONSTANT, f"its modifier holds a {step.op.name}")
        checks.expect(not step.shape, "its modifier is no scalar function")


def _check_values(k: Node, v: Node) -> None:
    checks.expect((v.shape[:-1], v.dtype) == (k.shape[:-1], k.dtype), "its keys and values differ")


def _check_attention(q: Node, k: Node, v: Node, *extras: Node, modifier: Node, **options: bool) -> None:
    _check_scores([(q, k)], extras, modifier)
    _check_values(k, v)


class TiledWeights:
    """An attention's weights as a scalar function, which more tiled passes work out from row statistics."""

    def __init__(
        self, result: Tensor, q: Tensor, k: Tensor, v: Tensor, *extras: Tensor, **options: Any
    ) -> None:
        self._q, self._k, self._v = q, k, v
        self._modifier, self._causal = options["modifier"], options["causal"]
        self._arguments: dict[Node, Tensor] = {}
        for extra in extras:
            self.argument(extra)
        top, normaliser = (
            self.argument(apply(ATTENTION_STATISTIC, result, q, k, *extras, name=name, **options)[..., None])
            for name in ("top", "normaliser")
        )
        self.weight: Tensor = apply(SOFTMAX_WEIGHT, wrap(self._modifier) - top) * normaliser

    def argument(self, x: Tensor) -> Tensor:
        """The scalar that stands for `x`, which broadcasts to the scores."""
        scalar = parameter(len(self._arguments) + 1, x.dtype)
        self._arguments[scalar.node] = x.broadcast_to((*self._q.shape[:-1], self._k.shape[-2]))
        return scalar

    def tiled_pass(self, weight: Tensor, operands: list[Tensor], *, turned: bool) -> Tensor:
        """`weight` takes the products of `operands`, whose third is the values, and then the arguments."""
        parameters = sorted(
            (node for node in walk([weight.node]) if node.op is PARAMETER), key=lambda node: node["number"]
        )
        products = [node for node in parameters if node not in self._arguments]
        used = [node for node in parameters if node in self._arguments]
        renumbered = {node: parameter(at, node.dtype).node for at, node in enumerate(products + used)}
        extras = (self._arguments[node].mT if turned else self._arguments[node] for node in used)
        return apply(
            ATTENTION_GRADIENT,
            *operands,
            *extras,
            modifier=replace([weight.node], renumbered)[0],
            causal=self._causal,
            turned=turned,
            paired=len(operands) > 3,
        )

    def gradients(
        self, t: Toolkit, g: Tensor, y: Tensor, factor: Tensor | None = None
    ) -> list[Tensor | None]:
        """For the inputs of `y`, which is `(weights * factor) @ v`."""
        q, k, v, dtype = self._q, self._k, self._v, self.weight.dtype
        row_mean = self.argument((widen(g) * widen(y)).sum(-1)[..., None])
        g_times_v, applied = parameter(len(self._arguments) + 1, dtype), self.weight
        if factor is not None:
            g_times_v, applied = g_times_v * factor, applied * factor
        of_score = self.weight * (g_times_v - row_mean)
        (of_product,) = t.pull_back(self._modifier, of_score, [parameter(0, dtype).node])
        # A mask or scale has the scores' shape, so its gradient holds them. It runs only if it is asked for.
        of_q, of_k, _, *of_extras = t.through_body(y.node, g)
        if of_product is not None:
            of_q = self.tiled_pass(of_product, [q, k, k, g, v], turned=False)
            of_k = self.tiled_pass(of_product, [k, q, q, v, g], turned=True)
        return [of_q, of_k, self.tiled_pass(applied, [k, q, g], turned=True), *of_extras]


def _gradient(t: Toolkit, g: Tensor, y: Tensor, *inputs: Tensor, **options: Any) -> Gradients:
    return TiledWeights(y, *inputs, **options).gradients(t, g, y)


def _arguments(node: Node) -> dict[str, Any] | None:
    if not node["zero_if_masked"] or len(node.inputs) not in (4, 5):
        return None
    q, k, v, scale = map(wrap, node.inputs[:4])
    mask = wrap(node.inputs[4]) if node.inputs[4:] else None
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "mask": mask, "causal": node["causal"]}
    if attention(**arguments, scale=scale).node is not node:
        return None
    return arguments | {"scale": number_or_node(node.inputs[3])}


@composite(
    check=_check_attention,
    gradient=_gradient,
    saved=Saved(at_least(3), modifier="node", causal="flag", zero_if_masked="flag"),
    signature=Signature(("q", "k", "v"), ("mask",), ("causal", "scale"), _arguments),
)
def ATTENTION(q: Tensor, k: Tensor, v: Tensor, *extras: Tensor, **options: Any) -> Tensor:
    """`softmax(modifier(q @ k.mT, *extras)) @ v`. All have one batch shape; extras, the scores' shape."""
    _, weights, total = _softmax_parts(q, k, *extras, **options)
    return cast(_product(weights / total, v), v.dtype)


def _check_statistic(
    result: Node, q: Node, k: Node, *extras: Node, modifier: Node, name: str, **options: bool
) -> None:
    checks.expect(name in ("top", "normaliser"), f"there is no statistic {name!r:.60}")
    _check_scores([(q, k)], extras, modifier)


@composite(
    check=_check_statistic,
    saved=Saved(at_least(3), modifier="node", causal="flag", zero_if_masked="flag", name="text"),
)
def ATTENTION_STATISTIC(
    result: Tensor, q: Tensor, k: Tensor, *extras: Tensor, name: str, **options: Any
) -> Tensor:
    """For each query of the attention that gave `result`: its weights are `exp(score - top) * normaliser`."""
    top, _, total = _softmax_parts(q, k, *extras, **options)
    return (top if name == "top" else 1 / total)[..., 0]


class _SideResult(Op):
    """The statistic with this `name`, as its input's own kernel leaves it."""

    def infer(self, node: Node) -> Type:
        return node.inputs[0].shape[:-1], dtypes.working(node.inputs[0].dtype)


SIDE_RESULT = _SideResult("attention_side_result")


def _with_hidden_weights(modifier: Node, is_seen: Tensor) -> Node:
    """A hidden score may be far above the row's top. Its weight would overflow, and its gradient be NaN."""

    def hide(node: Node) -> Node:
        if node.op is not SOFTMAX_WEIGHT:
            return node
        return SOFTMAX_WEIGHT(maths.where(is_seen, wrap(node.inputs[0]), -math.inf).node)

    return transform([modifier], hide)[0]


def _check_gradient(
    q: Node, k: Node, v: Node, *rest: Node, modifier: Node, paired: bool, **options: bool
) -> None:
    checks.expect(len(rest) >= 2 * paired, "its second product is missing")
    _check_scores([(q, k), (rest[0], rest[1])] if paired else [(q, k)], rest[2 * paired :], modifier)
    _check_values(k, v)


@composite(
    check=_check_gradient,
    saved=Saved(at_least(3), modifier="node", causal="flag", turned="flag", paired="flag"),
)
def ATTENTION_GRADIENT(
    q: Tensor, k: Tensor, v: Tensor, *rest: Tensor, modifier: Node, causal: bool, turned: bool, paired: bool
) -> Tensor:
    """`modifier(q @ k.mT, *rest) @ v`, with no softmax.

    If it is `paired`, the first two of `rest` make a second product. If it is `turned`, the keys' side is the
    original's queries, so a causal mask keeps the other triangle.
    """
    others = [_product(rest[0], rest[1].mT), *rest[2:]] if paired else rest
    arguments = [scores := _product(q, k.mT), *others]
    if causal:
        modifier = _with_hidden_weights(modifier, parameter(len(arguments), dtypes.bool_))
        arguments.append(_causally(full(scores.shape, True, dtypes.bool_), False, turned))
    weights = modified(modifier, arguments)
    return cast(_product(_causally(weights, 0, turned) if causal else weights, v), v.dtype)


TILED = (ATTENTION, ATTENTION_GRADIENT)


def multiplied_inputs(node: Node) -> tuple[Node, ...]:
    """Of a tiled op's inputs, those that are no extras."""
    return node.inputs[: 5 if node.attributes.get("paired") else 3]


def attention_after(q: Tensor, k: Tensor, v: Tensor, past: Tensor, scale: float, window: int = 0) -> Tensor:
    """Causal attention in which query i lines up with key `past + i`, and sees at most a `window` of keys.

    `past` is int64 `[..., 1, 1, 1]`. Kernels skip the keys that no query of a batch sees.
    """
    queries, keys = q.shape[-2], k.shape[-2]
    (*inputs, past), _, batch = attention_inputs(q, k, v, past, scale, is_mask=False)
    indices = (stretch(x, past.shape, "") for x in (iota(queries)[:, None], iota(keys)))
    edge, query, key = (parameter(number, dtypes.int64) for number in (2, 3, 4))
    score = parameter(0, inputs[-1].dtype) * parameter(1, inputs[-1].dtype)
    if window:
        score = maths.where(edge - (window - 1) <= key - query, score, -math.inf)
    modifier = maths.where(key - query <= edge, score, -math.inf).node
    result = apply(ATTENTION, *inputs, past, *indices, modifier=modifier, causal=False, zero_if_masked=True)
    return shapes.reshape(result, batch + result.shape[-2:])


def from_first_key(
    mask: Tensor | None, causal: bool, queries: Size, keys: Size
) -> tuple[Tensor | None, bool]:
    """The mask and flag for PyTorch's causal diagonal. It starts at the first key; ours ends at the last."""
    if not causal or queries == keys:
        return mask, causal
    seen = iota(keys) <= iota(queries)[:, None]
    hidden = False if mask is None or mask.dtype == dtypes.bool_ else -math.inf
    return seen if mask is None else maths.where(seen, mask, hidden), False


def _heads(x: Tensor) -> Size:
    return x.shape[-3] if x.ndim > 2 else 1


def _grouped(x: Tensor, *sizes: Size) -> Tensor:
    return shapes.reshape(x, (*x.shape[:-3], *sizes, *x.shape[-2:]))


def _score_inputs(q: Tensor, mask: Operand | None, scale: Operand | None) -> tuple[Node, list[Tensor]]:
    """The score modifier, and the inputs that it takes after the score."""
    working = dtypes.working(q.dtype)
    if scale is None:
        width = q.shape[-1]
        scale = (
            max(width, 1) ** -0.5
            if isinstance(width, int)
            else maths.rsqrt(maths.maximum(scalar(width, working, "attention"), 1))
        )
    factor = scalar(scale, working, "attention") if is_scalar(scale) else as_tensor(scale, "attention")
    score = parameter(0, working) * parameter(1, working)
    if mask is None:
        return score.node, [cast(factor, working)]
    mask = as_tensor(mask, "attention")
    if dtypes.is_integer(mask.dtype):
        raise DTypeError(
            f"attention: the mask is {mask.dtype}; pass a bool mask, which keeps True (mask != 0), "
            "or a float mask, which is added"
        )
    given = parameter(2, mask.dtype)
    score = (
        maths.where(given, score, -math.inf) if mask.dtype == dtypes.bool_ else score + cast(given, working)
    )
    return score.node, [cast(factor, working), mask]


def attention_inputs(
    q: Operand, k: Operand, v: Operand, mask: Operand | None, scale: Operand | None, is_mask: bool = True
) -> tuple[list[Tensor], Node, Shape]:
    """The op's inputs and its modifier; and the result's batch shape, in which no heads are grouped."""
    q, k, v = promoted("attention", q, k, v, floating=True)
    complaint = (
        f"attention: shapes do not fit [..., heads, tokens, dim]: q {q.shape}, k {k.shape}, v {v.shape}"
    )
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(complaint)
    width, keys = simplest([q.shape[-1], k.shape[-1]]), simplest([k.shape[-2], v.shape[-2]])
    q = fit(q, (*q.shape[:-1], width), complaint)
    k = fit(k, (*k.shape[:-2], keys, width), complaint)
    v = fit(v, (*v.shape[:-2], keys, v.shape[-1]), complaint)
    modifier, extras = _score_inputs(q, mask if is_mask else None, scale)
    if mask is not None and not is_mask:  # the caller's own modifier will read it
        extras.append(as_tensor(mask, "attention"))

    (shared,), heads = common_shape([(_heads(k),), (_heads(v),)]), _heads(q)
    is_grouped = shared not in (0, 1, heads) and heads != 1
    key_batch: Shape = common_shape([k.shape[:-2], v.shape[:-2]])
    batch = common_shape([q.shape[:-2], (*key_batch[:-1], 1) if is_grouped else key_batch])
    scores = (*batch, q.shape[-2], keys)
    extras = [
        stretch(x, scores, f"attention: a mask or scale of shape {x.shape} does not fit the scores {scores}")
        for x in extras
    ]
    q = stretch(q, batch + q.shape[-2:], complaint)
    if is_grouped:
        q = require(
            q, heads % shared, "==", 0, f"attention: {heads} query heads cannot share {shared} key heads"
        )
        q, *extras = (_grouped(x, shared, heads // shared) for x in (q, *extras))
        k, v = (_grouped(x, _heads(x), 1) for x in (k, v))
    k, v = (stretch(x, q.shape[:-2] + x.shape[-2:], complaint) for x in (k, v))
    return [q, k, v, *extras], modifier, batch


@advises_on_keywords
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    causal: bool = False,
    scale: Operand | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale + mask) @ v` on `[..., heads, tokens, dim]`.

    A bool mask keeps True; a float mask is added. With `causal`, query i sees the keys up to
    i + keys - queries. Where k and v have fewer heads, neighbouring query heads share one. A query whose
    keys are all masked gives 0. `scale` is `1 / sqrt(dim)` by default.
    """
    inputs, modifier, batch = attention_inputs(q, k, v, mask, scale)
    result = apply(ATTENTION, *inputs, modifier=modifier, causal=bool(causal), zero_if_masked=True)
    return shapes.reshape(result, batch + result.shape[-2:])
