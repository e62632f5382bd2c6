"""An op of several steps has a finite float16 result wherever its float32 result fits."""

import numpy as np
import onnx
import pytest

import graphc as gc
from tests.onnx.single_node import session_for

X = np.array([[40000, 20000, -40000, 8], [-40000, 100, 35000, 40000]], "float16")
WEIGHTS = {
    "one": np.ones(4),
    "large": X[0],
    "matrix": np.eye(4) * 4,
    "gates": np.ones((1, 4, 4)) / 2,
    "biases": np.array([[40000] * 4 + [-40000] * 4]),
}
BODIES = {
    "skip layer norm": "y = com.microsoft.SkipLayerNormalization(x, x, one, one, large)",
    "skip RMS norm": "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, one)",
    "biased GELU": "a = Abs(x) b = Neg(a) c = Abs(large) d = Neg(c) y = com.microsoft.BiasGelu(b, d)",
    "fast GELU": "a = Abs(x) b = Neg(a) c = Abs(large) d = Neg(c) y = com.microsoft.FastGelu(b, d)",
    "sum": "a = Neg(x) y = Sum(x, x, a)",
    "mean": "y = Mean(x, x)",
    "scaled product": "y = Gemm<alpha=0.125>(x, matrix)",
    "scaled bias": "a = Neg(matrix) b = Div(x, four) y = Gemm<beta=2.0>(b, a, x)",
    "mean and variance": "y = MeanVarianceNormalization<axes=[1]>(x)",
    "summed loss": "y = NegativeLogLikelihoodLoss(x, labels, one)",
    "recurrent gates": 'y = RNN<hidden_size=4, activations=["Relu"]>(steps, gates, gates, biases)',
}


def model_in(dtype, body, parse):
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = {**WEIGHTS, "four": np.array(4), "steps": np.full((1, 1, 4), 16000)}
    weights = {name: value.astype(dtype) for name, value in weights.items()}
    model = parse(f"(float[2, 4] x) => (float y) {{ {body} }}", labels=np.array([0, 3]), **weights)
    model.graph.input[0].type.tensor_type.elem_type = element
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize("name", BODIES)
def test_no_step_inside_an_op_overflows(name, parse, device):
    (expected,) = session_for(model_in("float32", BODIES[name], parse)).run(None, {"x": X.astype("float32")})
    found = gc.compile(gc.onnx.load(model_in("float16", BODIES[name], parse)).outputs["y"], device)(x=X)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, expected.astype("float16"), rtol=1e-3, atol=1e-3, strict=True)
