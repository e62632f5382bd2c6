"""Opsets before 7, which ONNX Runtime does not run, against what their specifications say."""

import numpy as np
import pytest

import graphc as gc

X = np.arange(-12, 12, dtype="float32").reshape(1, 2, 3, 4)
TWO = np.float32([2, 5])
BY_CHANNEL = TWO[:, None, None]


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (6, "Add<broadcast=1, axis=1>(x, two)", X + BY_CHANNEL),
        (6, "Mul<broadcast=1>(x, four)", X * X[0, 0, 0]),
        (1, "Sub<consumed_inputs=[0, 0]>(x, x)", 0 * X),
        (1, "Pow<broadcast=1, axis=1>(x, two)", X**BY_CHANNEL),
        (1, "Less<broadcast=1, axis=1>(x, two)", X < BY_CHANNEL),
        (6, "PRelu(x, two)", np.where(X < 0, X * BY_CHANNEL, X)),
        (
            6,
            "BatchNormalization<is_test=1, epsilon=0.0>(x, two, two, two, two)",
            (X - BY_CHANNEL) * BY_CHANNEL**0.5 + BY_CHANNEL,
        ),
        (6, "Dropout<is_test=1>(x)", X),
        (6, "Gemm<broadcast=1, transB=1>(rows, rows, two)", X[0, :, 0] @ X[0, :, 0].T + TWO),
        (
            1,
            "AveragePool<kernel_shape=[1, 4], pads=[0, 0, 0, 1], strides=[1, 2]>(x)",
            X.mean(3, keepdims=True),
        ),
        (1, 'Cast<to="INT32">(x)', X.astype("int32")),
        (1, "Clip<min=0.0>(x)", X.clip(0)),
        (1, "Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "Pad<paddings=[0, 0, 0, 1, 0, 0, 2, 0]>(x)", np.pad(X, [(0, 0), (0, 0), (0, 2), (1, 0)])),
        (1, "Reshape<shape=[0, -1]>(x)", X.reshape(1, -1)),
        (1, "Split(x)", X),
        (1, "Tile(x, three, three)", np.tile(X, 3)),
        (1, "Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
    ],
)
def test_an_old_node(opset, node, expected, parse):
    weights = {"two": TWO, "three": np.float32(3), "four": X[0, 0, 0], "rows": X[0, :, 0]}
    model = parse(f"(float[n, 2, 3, 4] x) => (y) {{ y = {node} }}", opset, **weights)
    found = gc.compile(gc.onnx.load(model).outputs)(x=X)["y"]
    np.testing.assert_allclose(found, expected, 1e-6, 1e-6, strict=True)
