"""Seeded random graphs, exported. `GRAPHC_TEST_EXPORTS=1000:500` runs 1,000 from seed 500."""

import os

import numpy as np
import pytest

from tests.onnx.exporting.round_trip import RUNNERS, Exported
from tests.property import bounded, pointwise_steps
from tests.property.bounded import mismatch
from tests.property.graphs import RandomGraph

COUNT, _, FIRST = os.environ.get("GRAPHC_TEST_EXPORTS", "40").partition(":")


@pytest.fixture(autouse=True)
def rough_sigmoid(monkeypatch):
    """The error of ONNX Runtime's `Sigmoid` is relative to 1, and not to the result."""

    def pointwise(function, x, *others, **options):
        result = bounded.pointwise(function, x, *others, **options)
        if function is not pointwise_steps.sigmoid:
            return result
        return result._replace(slack=np.asarray(result.slack + 2 * np.finfo(bounded.working(x.dtype)).eps))

    monkeypatch.setattr(pointwise_steps, "pointwise", pointwise)


@pytest.mark.parametrize("seed", range(int(FIRST or 0), int(FIRST or 0) + int(COUNT)))
def test_a_random_graph_makes_the_round_trip(seed):
    graph = RandomGraph(seed)
    values = [*graph.outputs, *graph.updates.values()]
    print(graph.recipe(), "\noutputs:", *values)
    exported = Exported([value.tensor for value in values])
    for name in RUNNERS:
        results = exported.runner(name)
        for run, sizes in enumerate(graph.sizes):
            feed = {value.name: value.runs[run].value for value in graph.values} | sizes
            for value, found in zip(values, results(feed), strict=True):
                problem = mismatch(value.runs[run], found)
                assert not problem, f"{name}: {value} at {sizes}: {problem}"
