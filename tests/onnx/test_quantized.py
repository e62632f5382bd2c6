"""Quantized weights match ONNX Runtime, and stay small."""

import ml_dtypes
import numpy as np
import pytest

import graphc as gc
from graphc.ir.graph import walk
from graphc.tensors.quantized import DEQUANTIZE

INNER, COLUMNS = 80, 24


def codes(rng, shape, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def feeds(rng):
    return [{"x": rng.standard_normal((rows, INNER), "float32")} for rows in (1, 9)]


def dequantizes_in_the_product(model):
    return any(node.op is DEQUANTIZE for node in walk([gc.onnx.load(model).outputs["y"].node]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("attributes", "scales", "product"),
    [
        ("", (), "MatMul"),
        ("<axis=1>", (COLUMNS,), "MatMul"),
        ("<axis=0, block_size=32>", (3, COLUMNS), "MatMul"),
        ("<axis=0>", (COLUMNS,), "Gemm<transB=1>"),
    ],
)
def test_dequantized_weights_under_a_product(dtype, attributes, scales, product, parse, agrees, rng):
    model = parse(
        f"""(float[n, {INNER}] x) => (float[n, ?] y)
        {{ w = DequantizeLinear{attributes}(q, s, z) y = {product}(x, w) }}""",
        q=codes(rng, (INNER, COLUMNS) if product == "MatMul" else (COLUMNS, INNER), dtype),
        s=rng.random(scales, "float32"),
        z=codes(rng, scales, dtype),
    )
    agrees(model, *feeds(rng))
    assert dequantizes_in_the_product(model)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_low_bit_products(bits, zeros, parse, agrees, rng):
    model = parse(
        f"""(float[n, {INNER}] x) => (float[n, ?] y)
        {{ y = com.microsoft.MatMulNBits<K={INNER}, N={COLUMNS}, bits={bits}, block_size=32>
            (x, q, s{zeros}) }}""",
        q=codes(rng, (COLUMNS, 3, 4 * bits), np.uint8),
        s=rng.random(COLUMNS * 3, "float32"),
        z=codes(rng, (COLUMNS, 3 if bits == 8 else 2), np.uint8),
    )
    agrees(model, *feeds(rng))
    assert dequantizes_in_the_product(model)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.uint4])
def test_activations_saturate_at_their_type(dtype, parse, agrees, rng):
    text = "(float[n, ?] x) => (float[n, ?] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    agrees(parse(text, s=np.float32(0.01), z=np.ones((), dtype)), *feeds(rng))


def test_dynamic_quantization_of_zeros_is_finite(parse, agrees):
    text = "(float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    agrees(parse(text), {"x": np.zeros(3, "float32")})


def test_onnx_runtimes_quantized_ops(parse, agrees, rng):
    text = """(uint8[n, 6, 3, 3] x) => (uint8[n, ?] y, float[n, ?] real, uint8[n, ?, ?, ?] b) {
        a = com.microsoft.QLinearAdd(x, s, z, x, t, z, t, z)
        b = com.microsoft.QLinearMul(a, s, z, x, s, z, t, z)
        c = com.microsoft.QLinearGlobalAveragePool(b, t, z, t, z) d = Flatten(c)
        y = com.microsoft.QGemm<transB=1>(d, s, z, w, each, zeros, bias, t, z)
        real = com.microsoft.QGemm<transB=1, alpha=0.5>(d, s, z, w, each, zeros) }"""
    weight = codes(rng, (4, 6), np.int8) // 2  # with all 8 bits, ONNX Runtime saturates on some CPUs
    scalars = {"s": np.float32(0.0213), "t": np.float32(0.0571), "z": np.uint8(120)}
    columns = {
        "each": rng.random(4, "float32") / 50,
        "zeros": np.zeros(4, "int8"),
        "bias": np.arange(4, dtype="int32") * 900,
    }
    agrees(
        parse(text, w=weight, **scalars, **columns),
        {"x": codes(rng, (2, 6, 3, 3), np.uint8)},
    )


def test_onnx_runtimes_simple_fusions(parse, agrees, rng):
    text = f"""(float[1, n, {INNER}] x) => (float[1, n, ?] y, float[1, n, ?] total) {{
        a = com.microsoft.BiasGelu(x, u) b = com.microsoft.FastGelu(a) c = com.microsoft.QuickGelu(b)
        d = com.microsoft.SkipLayerNormalization(c, x, u, v, u)
        e, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(d, x, v)
        y = SimplifiedLayerNormalization(e, u) }}"""
    model = parse(text, u=rng.random(INNER, "float32"), v=rng.random(INNER, "float32"))
    agrees(model, {"x": rng.standard_normal((1, 3, INNER), "float32")})


def test_a_convolution_of_dequantized_bytes_sums_integers_and_divides_nothing(parse, agrees, rng):
    model = parse(
        """(uint8[n, 8, 6, 6] x) => (uint8[n, 8, 6, 6] y) {
            image = DequantizeLinear(x, step, zero)  filters = DequantizeLinear<axis=0>(q, scales)
            sums = Conv<pads=[1, 1, 1, 1]>(image, filters, bias)  r = QuantizeLinear(sums, wide, zero)
            result = DequantizeLinear(r, wide, zero)  both = Add(result, image)
            y = QuantizeLinear(both, wide, zero)
        }""",
        q=codes(rng, (8, 8, 3, 3), np.int8) // 2,
        scales=np.float32(2.0) ** rng.integers(-9, -6, 8).astype("float32"),
        bias=rng.integers(-9, 9, 8).astype("float32"),
        step=np.float32(0.25),
        wide=np.float32(1.7),
        zero=np.uint8(128),
    )
    launches = gc.compile(gc.onnx.load(model).outputs, "cpu")._runner.compilation.plan.launches
    (product,) = (launch.kernel for launch in launches if hasattr(launch.kernel, "left"))
    assert product.left.dtype == gc.int32 and "divide" not in [node.op.name for node in product.nodes]
    agrees(model, {"x": codes(rng, (2, 8, 6, 6), np.uint8)}, nmse=1e-6)
