"""Linear models and support vector machines."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from graphc import control
from graphc.ir import dtypes
from graphc.onnx.ops.ml.scores import (
    Floats,
    Ints,
    Strings,
    as_rows,
    for_both_classes,
    labels_of,
    looked_up,
    ml,
    table,
    transformed,
)
from graphc.onnx.registry import Call, chosen
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import cast

_KERNEL = ("kernel_type", "kernel_params")


def _affine(x: Tensor, coefficients: Floats, intercepts: Floats, count: int) -> Tensor:
    return as_rows(x) @ table(np.reshape(coefficients or [], (count, -1)).T) + table(intercepts or [0])


@ml("LinearRegressor")
def regress(
    x: Tensor, *, coefficients: Floats, intercepts: Floats, targets: int, post_transform: str
) -> Tensor:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@ml("LinearClassifier")
def classify(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats,
    classlabels_ints: Ints,
    classlabels_strings: Strings,
    multi_class: int,
    post_transform: str,
    call: Call,
) -> tuple[Tensor, Tensor]:
    labels = labels_of(classlabels_ints, classlabels_strings, call)
    scores = _affine(x, coefficients, intercepts, len(intercepts) if intercepts else int(labels.size))
    if scores.shape[1] == 1 and labels.size == 2:
        return looked_up(labels, scores[:, 0] > 0), for_both_classes(scores, True, post_transform)
    labels = labels if labels.size == scores.shape[1] else labels.reshape(scores.shape[1])
    return looked_up(labels, scores.argmax(1)), transformed(scores, post_transform)


def _kernel(x: Tensor, vectors: Floats, count: int, *, kernel_type: str, kernel_params: Floats) -> Tensor:
    """`[samples, support vectors]`."""
    rows, supports = as_rows(x), table(np.reshape(vectors or [], (count, -1)))
    (gamma, offset, degree), dots = kernel_params or (0, 0, 0), rows @ supports.T
    kernels = {
        "LINEAR": dots,
        "POLY": (dots * gamma + offset) ** degree,
        "SIGMOID": maths.tanh(dots * gamma + offset),
        "RBF": maths.exp(((rows[:, None] - supports) ** 2).sum(-1) * -gamma),
    }
    return chosen("kernel_type", kernel_type, kernels)


@ml("SVMRegressor", also=_KERNEL)
def regress_by_supports(
    x: Tensor,
    *,
    support_vectors: Floats,
    n_supports: int,
    coefficients: Floats,
    rho: Floats,
    one_class: int,
    post_transform: str,
    **kernel: Any,
) -> Tensor:
    features = _kernel(x, support_vectors, n_supports, **kernel) if n_supports else x
    scores = _affine(features, coefficients, rho, 1)
    return transformed(maths.where(scores > 0, 1.0, -1.0) if one_class else scores, post_transform)


def _coupled(wins: Tensor) -> Tensor:
    """Each class's probability, from `wins[:, i, j]`: that of i against j.

    It is the second method of Wu, Lin and Weng (2004). Each sample stops where LIBSVM's would.
    """
    count = int(wins.shape[1])
    classes, losses = creation.iota(count), wins.mT
    q = maths.where(classes[:, None] == classes, (losses * losses).sum(2, keepdims=True), -losses * wins)

    def residuals(p: Tensor) -> Tensor:
        qp = (q * p[:, None]).sum(2)
        return qp - (p * qp).sum(1, keepdims=True)

    def is_open(p: Tensor) -> Tensor:
        return abs(residuals(p)).max(1, keepdims=True) >= 0.005 / count

    def improve_class(p: Tensor, at: Tensor) -> tuple[Tensor, tuple[()]]:
        p -= maths.where(classes == at, residuals(p) / (losses * losses).sum(2), 0)
        return p / p.sum(1, keepdims=True), ()

    def sweep(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        p, done = state
        return maths.where(is_open(p), control.scan(improve_class, p, classes)[0], p), done + 1

    start = creation.full(wins.shape[:2], 1 / count), creation.zeros((), dtypes.int64)
    result: Tensor = control.while_loop(
        lambda state: is_open(state[0]).any() & (state[1] < 100), sweep, start
    )[0]
    return result


@ml("SVMClassifier", also=_KERNEL)
def classify_by_supports(
    x: Tensor,
    *,
    support_vectors: Floats,
    vectors_per_class: Ints,
    coefficients: Floats,
    rho: Floats,
    prob_a: Floats,
    prob_b: Floats,
    classlabels_ints: Ints,
    classlabels_strings: Strings,
    post_transform: str,
    call: Call,
    **kernel: Any,
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a score, which is a vote for the first if it is positive."""
    labels = labels_of(classlabels_ints, classlabels_strings, call)
    count = int(labels.size)
    if not vectors_per_class or not sum(vectors_per_class):
        scores = _affine(x, coefficients, rho and rho[:1], count)
        return looked_up(labels, scores.argmax(1)), transformed(scores, post_transform)
    owners, duals = (
        np.repeat(range(count), vectors_per_class),
        np.reshape(coefficients or [], (count - 1, -1)),
    )
    pairs = list(combinations(range(count), 2))
    weights = [(owners == i) * duals[j - 1] + (owners == j) * duals[i] for i, j in pairs]
    scores = _kernel(x, support_vectors, len(owners), **kernel) @ table(np.transpose(weights)) + table(rho)
    firsts, seconds = np.eye(count)[np.transpose(pairs)]
    votes = cast(scores > 0, dtypes.float32) @ table(firsts - seconds) + table(seconds.sum(0))
    label = looked_up(labels, votes.argmax(1))
    if not prob_a:
        return label, for_both_classes(scores, False, post_transform) if count == 2 else transformed(
            scores, post_transform
        )
    chances = maths.sigmoid(-(scores * table(prob_a) + table(prob_b))).clip(1e-7, 1 - 1e-7)
    places = np.full((count, count), 2 * len(pairs))
    for at, (i, j) in enumerate(pairs):
        places[i, j], places[j, i] = at, len(pairs) + at
    wins = shapes.concat([chances, 1 - chances, chances[:, :1] * 0], 1).take(table(places, dtypes.int64), 1)
    return label, transformed(_coupled(wins), post_transform)
