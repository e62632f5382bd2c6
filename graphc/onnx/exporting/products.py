"""Matrix products: `MatMul`, `Gemm`, and ONNX Runtime's `MatMulNBits` for quantized weights."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.sources import Source
from graphc.ir.structured import MATMUL
from graphc.ir.views import TRANSPOSE
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.translation import Compact, Translation, exports, shortcut
from graphc.onnx.exporting.views import reshaped
from graphc.passes.engine import rule
from graphc.symbolic import Shape, product
from graphc.tensors import shapes
from graphc.tensors.fourier import FOURIER
from graphc.tensors.operands import cast, common_shape, wrap
from graphc.tensors.quantized import DEQUANTIZE

CONTRIBUTED = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)
LOW_BIT_PRODUCT = Source("MatMulNBits")


def _matrices(t: Translation, side: Node, batch: int, matrix: Shape) -> Compact:
    """`MatMul` broadcasts the batch, so only that stays compact."""
    given = t.compact(side).padded(len(side.shape))
    kept = given.shape[:batch]
    whole = kept + side.shape[batch:]
    return Compact(reshaped(t, t.expanded(given, whole), whole, kept + matrix), kept)


@exports(MATMUL)
def _matmul(t: Translation, node: Node) -> Compact:
    batch, rows, inner, columns = MATMUL.groups(node)
    lines = rows if rows and not batch else (product(rows),)
    left = _matrices(t, node.inputs[0], len(batch), (*lines, product(inner)))
    right = _matrices(t, node.inputs[1], len(batch), (product(inner), product(columns)))
    kept = common_shape([left.shape, right.shape])
    result, shape = left.value.combined("MatMul", right.value), kept + rows + columns
    return Compact(reshaped(t, result, (*kept, *lines, product(columns)), shape), shape)


@shortcut(ew.ADD)
def _gemm(t: Translation, node: Node) -> Value | None:
    matmul, bias = node.inputs
    if matmul.op is not MATMUL or node.dtype != dtypes.float32 or not t.has_one_reader(matmul):
        return None
    if list(map(len, MATMUL.groups(matmul))) != [0, 1, 1, 1] or len(t.compact(bias).shape) != 1:
        return None
    left, right = (t.full(side.inputs[0] if side.op is TRANSPOSE else side) for side in matmul.inputs)
    flags = {name: 1 for name, side in zip(("transA", "transB"), matmul.inputs) if side.op is TRANSPOSE}
    return t.builder.node("Gemm", left, right, t.compact(bias).value, dtype=node.dtype, **flags)


@rule(MATMUL)
def keep_weight_quantized(node: Node) -> Node | None:
    """`x @ dequantize(...).T` in 4 bits, whose codes have the layout of `MatMulNBits` already.

    In 8 bits that op is ten times as slow as a weight that the runtime dequantizes when it loads the file.
    """
    x, right = node.inputs
    if (node["batch"], node["inner"], len(right.shape)) != (0, 1, 2) or right.op is not TRANSPOSE:
        return None
    (weight,) = right.inputs
    if weight.op is not DEQUANTIZE or weight["bits"] != 4 or weight["group"] not in _BLOCK_SIZES:
        return None
    codes, scales, *zeros = map(wrap, weight.inputs)
    (rows, groups), group = scales.shape, weight["group"]
    if zeros or node.dtype != dtypes.float32 or len(x.shape) < 2 or not isinstance(rows, int) or not rows:
        return None
    blocks, scales = shapes.reshape(codes, (rows, groups, group // 2)), cast(scales, dtypes.float32)
    return LOW_BIT_PRODUCT(x, blocks.node, scales.node, block_size=group, shape=node.shape, dtype=node.dtype)


@exports(LOW_BIT_PRODUCT)
def _low_bit_product(t: Translation, node: Node) -> Value:
    return t.builder.node(
        "MatMulNBits",
        *map(t.full, node.inputs),
        dtype=node.dtype,
        domain=CONTRIBUTED,
        K=node.inputs[0].shape[-1],
        N=node.shape[-1],
        bits=4,
        block_size=node["block_size"],
    )


@exports(FOURIER)
def _fourier(t: Translation, node: Node) -> Value:
    """With one batch axis, which is what runtimes have."""
    *rows, length = node.inputs[0].shape
    real, imag = (
        t.full(x).op("Reshape", t.sizes.vector((product(rows), length, 1)), allowzero=1) for x in node.inputs
    )
    spectrum = real.op("Concat", imag, axis=2).op("DFT").op("Transpose", perm=[0, 2, 1])
    return spectrum.op("Reshape", t.sizes.vector(node.shape), allowzero=1)
