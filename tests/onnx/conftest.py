import numpy as np
import onnx
import pytest

import graphc as gc
from tests.onnx.single_node import session_for


@pytest.fixture
def parse():
    """A model from ONNX's text form, with arrays as its initializers."""

    def parsed(text, opset=21, **weights):
        opsets = f'["": {opset}, "com.microsoft": 1, "own": 1]'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> graph {text}")
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
        )
        return model

    return parsed


@pytest.fixture
def agrees():
    """Compiles a model once, and holds it against ONNX Runtime on each set of inputs."""

    def check(source, *feeds, nmse=1e-10, device="cpu"):
        program = gc.compile(gc.onnx.load(source).outputs, device)
        session = session_for(source)
        for feed in feeds:
            for expected, found in zip(session.run(None, feed), program(feed).values(), strict=True):
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
                assert gc.testing.nmse(expected, found) <= nmse
        return program

    return check
