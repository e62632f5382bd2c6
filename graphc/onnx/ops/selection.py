"""Ops that keep some of their input, so that data decides how long the result is."""

from __future__ import annotations

from graphc.control import while_loop
from graphc.ir import dtypes
from graphc.onnx import folding
from graphc.onnx.registry import chosen, op
from graphc.symbolic import product
from graphc.tensors import Tensor, compaction, creation, indexing, maths, shapes, sorting
from graphc.tensors.operands import cast, fit


def _true_places(x: Tensor) -> list[Tensor]:
    x = x if x.ndim else x.reshape(1)
    if (value := folding.pinned(x)) is None or value.dtype == object:
        return list(compaction.nonzero(x))
    return [folding.literal(places) for places in value.nonzero()]


@op("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return shapes.stack(_true_places(x))


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    return indexing.take(x, _true_places(condition)[0], axis)


@op("Unique")
def unique(x: Tensor, *, axis: int | None, sorted: int) -> tuple[Tensor, ...]:
    if axis is not None:
        folding.fixed_size(product(x.moveaxis(axis, 0).shape[1:]), "size of the slices")
    values, firsts, inverse, counts = sorting.unique(x, True, True, True, axis)
    if sorted:
        return values, firsts, inverse.ravel(), counts
    order = firsts.argsort()
    return (
        indexing.take(values, order, axis or 0),
        firsts[order],
        order.argsort()[inverse.ravel()],
        counts[order],
    )


def _overlap(boxes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union. A box is its low corner and then its high one. Empty boxes give NaN or 0."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = maths.maximum(high - low, 0)
        return sides[..., 0] * sides[..., 1]

    (low, high), (other_low, other_high) = shapes.split(boxes, 2, -1), shapes.split(others, 2, -1)
    shared = area(maths.maximum(low, other_low), maths.minimum(high, other_high))
    return shared / (area(low, high) + area(other_low, other_high) - shared)


@op("NonMaxSuppression")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    lowest_score: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    """Each round keeps the best box that is left of every class, and drops those that overlap it."""
    batches, _, count = scores.shape
    boxes = fit(boxes, (batches, count, 4), f"boxes {boxes.shape} do not go with scores {scores.shape}")
    first, second = shapes.split(boxes, 2, -1)
    if chosen("center_point_box", center_point_box, {0: False, 1: True}):
        corners = [first - second / 2, first + second / 2]
    else:
        corners = [maths.minimum(first, second), maths.maximum(first, second)]
    order = scores.argsort(2, descending=True)
    ranked = shapes.concat(corners, -1)[creation.iota(batches)[:, None, None], order]
    limit, threshold = (0 if x is None else x.reshape(()) for x in (most, most_overlap))

    def keep_best(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        rounds, left, kept = state
        is_best = left & (cast(left, dtypes.int32).cumsum(2) == 1)
        best = maths.where(is_best[..., None], ranked, 0).sum(2, keepdims=True)
        return rounds + 1, left & ~is_best & ~(_overlap(ranked, best) > threshold), kept | is_best

    none = creation.zeros(scores.shape, dtypes.bool_)
    left = ~none if lowest_score is None else scores.take_along_axis(order, 2) > lowest_score.reshape(())
    *_, kept = while_loop(lambda state: (state[0] < limit) & state[1].any(), keep_best, (0, left, none))
    places = compaction.nonzero(kept)
    return shapes.stack([*places[:2], order[places]], 1)
