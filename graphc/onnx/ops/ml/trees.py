"""Ensembles of decision trees. All samples go down all trees together, a level in each round of one loop."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc import control
from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.onnx import folding
from graphc.onnx.ops.indexing import unchecked_gather
from graphc.onnx.ops.ml.scores import (
    TRANSFORMS,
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
from graphc.tensors import Tensor, maths
from graphc.tensors.operands import cast

# These two stand in the order in which TreeEnsemble numbers them.
_TESTS = {
    f"BRANCH_{name}": test
    for name, test in zip(
        ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"),
        (operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne),
    )
}
_TOTALS: dict[str, tuple[Callable[[Tensor], Tensor], np.ufunc]] = {
    "AVERAGE": (lambda x: x.mean(1), np.add),
    "SUM": (lambda x: x.sum(1), np.add),
    "MIN": (lambda x: x.min(1), np.minimum),
    "MAX": (lambda x: x.max(1), np.maximum),
}
_MODES = {name: mode for mode, name in enumerate([*_TESTS, "BRANCH_MEMBER", "LEAF"])}
_MEMBER, _LEAF = _MODES["BRANCH_MEMBER"], _MODES["LEAF"]


@dataclass(frozen=True)
class _Forest:
    """Each array has a row for each node, but for `roots`. A leaf is its own child."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array  # a node's members, filled out with NaN; any other test has its threshold first
    children: Array  # where the test fails, and where it holds
    takes_missing: Array

    def _depth(self) -> int:
        level = self.roots
        for depth in range(len(self.modes) + 1):
            if not (level := level[self.modes[level] != _LEAF]).size:
                return depth
            level = np.unique(self.children[level])
        raise ShapeError("a tree has a cycle")

    def leaves(self, x: Tensor) -> Tensor:
        """`[samples, trees]`."""
        if min(self.children.min(), self.roots.min()) < 0 or self.children.max() >= len(self.modes):
            raise ShapeError("a tree leads to a node that is not there")
        modes, features, children = (
            table(part, dtypes.int64) for part in (self.modes, self.features, self.children.ravel())
        )
        thresholds, takes_missing = table(self.thresholds, x.dtype), table(self.takes_missing, dtypes.bool_)

        def descend(nodes: Tensor, _: None) -> tuple[Tensor, tuple[()]]:
            value, own = (
                x.take_along_axis(unchecked_gather(features, nodes), 1),
                unchecked_gather(thresholds, nodes),
            )
            results = [
                *(test(value, own[..., 0]) for test in _TESTS.values()),
                (value[..., None] == own).any(-1),
            ]
            first, *others = sorted(set(self.modes.tolist()) - {_LEAF})
            holds = results[first]
            for mode in others:
                holds = maths.where(unchecked_gather(modes, nodes) == mode, results[mode], holds)
            holds |= value.isnan() & unchecked_gather(takes_missing, nodes)
            return unchecked_gather(children, 2 * nodes + holds), ()

        nodes, depth = (
            table(self.roots, dtypes.int64).broadcast_to((x.shape[0], len(self.roots))),
            self._depth(),
        )
        return control.scan(descend, nodes, length=depth)[0] if depth else nodes


def _predicted(
    x: Tensor, forest: _Forest, votes: tuple[Any, Any, Any], targets: int, aggregate: str
) -> Tensor:
    """`votes` lists leaves, their targets and their weights. A target without a vote gets 0."""
    total, combine = chosen("aggregate_function", aggregate, _TOTALS)
    absent = {"MIN": np.inf, "MAX": -np.inf}.get(aggregate, 0.0)
    weights = np.full((len(forest.modes), targets), absent)
    combine.at(weights, votes[:2], votes[2])
    scores = total(unchecked_gather(table(weights, x.dtype), forest.leaves(x)))
    return maths.where(scores == absent, 0, scores) if absent else scores


def _array(given: Tensor | Sequence[Any] | None) -> Array:
    return np.asarray(folding.fixed(given) if isinstance(given, Tensor) else given or [])


def _working(x: Tensor) -> DType:
    return dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32


def _listed_attributes(voter: str) -> list[str]:
    nodes = [
        "treeids",
        "nodeids",
        "featureids",
        "modes",
        "truenodeids",
        "falsenodeids",
        "missing_value_tracks_true",
    ]
    numbers = ["nodes_values", "nodes_hitrates", "base_values", f"{voter}_weights"]
    votes = [f"{voter}_{name}" for name in ("treeids", "nodeids", "ids")]
    return [
        *(f"nodes_{name}" for name in nodes),
        *votes,
        *numbers,
        *(f"{name}_as_tensor" for name in numbers),
    ]


def _numbers(given: dict[str, Any], name: str) -> Array:
    tensor = given.get(f"{name}_as_tensor")
    return _array(given[name] if tensor is None else tensor)


def _from_lists(x: Tensor, voter: str, targets: int, aggregate: str, given: dict[str, Any]) -> Tensor:
    """For the two older ops, which name a node by its tree and its number."""
    trees = given["nodes_treeids"]
    places = {key: at for at, key in enumerate(zip(trees, given["nodes_nodeids"], strict=True))}
    modes = np.array([chosen("nodes_modes", mode, _MODES) for mode in given["nodes_modes"]])
    children = [
        [at if modes[at] == _LEAF else places[tree, side] for side in sides]
        for at, (tree, *sides) in enumerate(
            zip(trees, given["nodes_falsenodeids"], given["nodes_truenodeids"], strict=True)
        )
    ]
    forest = _Forest(
        np.unique(trees, return_index=True)[1],
        modes,
        np.where(modes == _LEAF, 0, given["nodes_featureids"]),
        _numbers(given, "nodes_values").reshape(len(modes), 1),
        np.array(children),
        np.broadcast_to(given["nodes_missing_value_tracks_true"] or 0, modes.shape),
    )
    leaves = [places[key] for key in zip(given[f"{voter}_treeids"], given[f"{voter}_nodeids"], strict=True)]
    votes = leaves, given[f"{voter}_ids"], _numbers(given, f"{voter}_weights")
    scores, bases = (
        _predicted(as_rows(x, _working(x)), forest, votes, targets, aggregate),
        _numbers(given, "base_values"),
    )
    return scores + table(bases[-targets:], scores.dtype) if bases.size else scores


@ml("TreeEnsembleRegressor", also=_listed_attributes("target"))
def regress(
    x: Tensor, *, n_targets: int, aggregate_function: str, post_transform: str, **given: Any
) -> Tensor:
    scores = _from_lists(x, "target", n_targets, aggregate_function, given)
    return cast(transformed(scores, post_transform), dtypes.float32)


@ml("TreeEnsembleClassifier", also=_listed_attributes("class"))
def classify(
    x: Tensor,
    *,
    classlabels_int64s: Ints,
    classlabels_strings: Strings,
    post_transform: str,
    call: Call,
    **given: Any,
) -> tuple[Tensor, Tensor]:
    labels = labels_of(classlabels_int64s, classlabels_strings, call)
    if labels.size != 2 or len(set(given["class_ids"])) > 1:
        scores = _from_lists(x, "class", int(labels.size), "SUM", given)
        return looked_up(labels, scores.argmax(1)), cast(transformed(scores, post_transform), dtypes.float32)
    score = _from_lists(x, "class", 1, "SUM", given | {"class_ids": [0] * len(given["class_ids"])})
    is_probability = post_transform == "NONE" and bool((_numbers(given, "class_weights") >= 0).all())
    label = looked_up(labels, score[:, 0] > 0.5 * is_probability)
    return label, cast(for_both_classes(score, is_probability, post_transform), dtypes.float32)


@ml(
    "TreeEnsemble",
    also=[f"nodes_{side}{what}" for side in ("true", "false") for what in ("nodeids", "leafs")],
)
def predict(
    x: Tensor,
    *,
    tree_roots: list[int],
    nodes_modes: Tensor,
    nodes_featureids: list[int],
    nodes_splits: Tensor,
    nodes_missing_value_tracks_true: Ints,
    nodes_hitrates: Tensor | None,
    membership_values: Tensor | None,
    leaf_targetids: list[int],
    leaf_weights: Tensor,
    n_targets: int,
    aggregate_function: int,
    post_transform: int,
    **branches: list[int],
) -> Tensor:
    modes, members = _array(nodes_modes), _array(membership_values)
    leaves = len(modes) + np.arange(len(leaf_targetids))
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    thresholds = np.full((leaves[-1] + 1, max(1, *map(len, sets))), np.nan)
    thresholds[: len(modes), 0] = _array(nodes_splits)
    for node, own in zip(np.flatnonzero(modes == _MEMBER), sets):
        thresholds[node, : len(own)] = own
    children = [
        np.append(
            np.array(branches[f"nodes_{side}leafs"]) * len(modes) + branches[f"nodes_{side}nodeids"], leaves
        )
        for side in ("false", "true")
    ]
    forest = _Forest(
        np.array(tree_roots),
        np.append(modes, np.full(len(leaves), _LEAF)),
        np.append(nodes_featureids, 0 * leaves),
        thresholds,
        np.transpose(children),
        np.append(np.broadcast_to(nodes_missing_value_tracks_true or 0, modes.shape), 0 * leaves),
    )
    aggregate = chosen("aggregate_function", aggregate_function, dict(enumerate(_TOTALS)))
    votes = leaves, leaf_targetids, _array(leaf_weights)
    scores = _predicted(as_rows(x, _working(x)), forest, votes, n_targets, aggregate)
    return cast(
        chosen("post_transform", post_transform, dict(enumerate(TRANSFORMS.values())))(scores), x.dtype
    )
