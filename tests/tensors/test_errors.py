"""What cannot work fails where it is written, with a message that names the op and the values."""

import numpy as np
import pytest

import graphc as gc

NAMES = {
    "gc": gc,
    "np": np,
    "x": gc.input("x", ("batch", 3)),
    "w": gc.input("w", (4, 2)),
    "cube": gc.input("cube", (2, 3, 4)),
    "ids": gc.input("ids", (4,), "int64"),
    "image": gc.input("image", (1, 3, 5, 5)),
}
# For each error: a line of source, and the parts that the message must have.
REFUSED = {
    gc.ShapeError: [
        ("x @ w", "matmul: inner sizes differ: (batch, 3) @ (4, 2)"),
        ("x @ 2", "matmul", "(batch, 3) @ ()"),
        ("cube @ gc.ones((3, 4, 1))", "matmul", "(2, 3, 4) @ (3, 4, 1)"),
        ("x + w", "add", "(batch, 3) and (4, 2)"),
        ("gc.where(x > 0, x, w)", "where", "(4, 2)"),
        ("w.reshape(3, 3)", "reshape", "(4, 2)", "(3, 3)"),
        ("w.reshape(3, -1)", "reshape", "(4, 2)"),
        ("w.reshape(-1, -1)", "reshape", "-1"),
        ("w.reshape(0, -1)", "reshape", "(0, -1)"),
        ("x.sum(2)", "sum", "axis 2"),
        ("x.mean((0, -2))", "mean", "repeated"),
        ("gc.softmax(x, 5)", "softmax", "axis 5"),
        ("gc.zeros((0, 2)).max(0)", "max", "(0, 2)", "empty"),
        ("gc.zeros(0).argmin()", "argmin", "empty"),
        ("gc.transpose(cube, (0, 1))", "transpose", "(2, 3, 4)"),
        ("w.squeeze(0)", "squeeze", "(4, 2)"),
        ("w.broadcast_to((4, 3))", "broadcast_to", "(4, 2)", "(4, 3)"),
        ("gc.concat([x, w])", "concat", "(batch, 3) and (4, 2)"),
        ("gc.concat([])", "concat", "at least one"),
        ("gc.stack([w, ids])", "stack", "(4, 2) and (4,)"),
        ("gc.split(w, 3)", "split", "(4, 2)", "3"),
        ("gc.pad(w, -1)", "pad", "-1"),
        ("gc.pad(w, [(1, 1)] * 3)", "pad", "2 pairs"),
        ("gc.repeat(w, -1)", "repeat", "-1"),
        ("gc.tril(ids)", "tril", "(4,)"),
        ("gc.zeros((2, -1))", "(2, -1)", "negative"),
        ("gc.arange(0, 5, 0)", "arange", "step"),
        ("w[::0]", "index", "step"),
        ("w[ids, ids[:3]]", "index", "(4,) and (3,)"),
        ("w[np.ones(3, bool)]", "mask of shape (3,)", "(4, 2)"),
        ("w.at[:, ids > 0].set(0)", "mask of shape (4,)", "(4, 2) from axis 1"),
        ("w.at[w > 0].set([[1], [2]])", "at.set", "(2, 1)", "gc.where"),
        ("w[:, ids > 0]", "mask of shape (4,)", "(4, 2) from axis 1"),
        ("w[:ids]", "one integer", "(4,)"),
        ("gc.arange(ids)", "arange", "(4,)"),
        ("gc.nonzero(ids[0])", "nonzero", "without axes"),
        ("gc.repeat(w, [1, -2], 1)", "repeat", "-2"),
        ("gc.repeat(w, ids, 1)", "repeat", "(4,)"),
        ("gc.unique(x, axis=1)", "unique", "fixed sizes"),
        ("gc.input('y', x[x > 0].shape)", "input", "from data"),
        ("w.at[0].set(ids)", "at.set", "(4,)", "(2,)"),
        ("gc.take_along_axis(w, ids)", "take_along_axis", "(4,)", "(4, 2)"),
        ("gc.topk(w, 3)", "topk", "k = 3", "(4, 2)"),
        ("gc.einsum('ij,jk', x, w)", "einsum", "(batch, 3), (4, 2)"),
        ("gc.einsum('ijk->i', w)", "einsum", "'ijk'"),
        ("gc.einsum('ij->k', w)", "einsum", "'ij->k'"),
        ("gc.layer_norm(x, ids)", "layer_norm", "(4,)", "(batch, 3)"),
        ("gc.attention(x, w, w)", "attention", "q (batch, 3), k (4, 2)"),
        ("gc.attention(w, w, w, x)", "attention", "mask", "(batch, 3)"),
        ("gc.attention(image[0], cube @ gc.ones((4, 5)), cube)", "attention", "3 query heads", "2 key heads"),
        ("gc.conv2d(image, gc.ones((2, 4, 1, 1)))", "conv2d", "4 channels", "(1, 3, 5, 5)"),
        ("gc.conv2d(image, gc.ones((2, 3, 7, 1)))", "conv2d", "(7, 1)"),
        ("gc.conv2d(image, gc.ones((2, 3, 1, 1)), ids)", "conv2d", "bias", "(4,)"),
        ("gc.max_pool2d(image, 2, stride=0)", "max_pool2d", "stride"),
        ("gc.tensor([[1], [1, 2]])", "tensor", "regular"),
        ("w.set(np.ones(3))", "'w'", "(4, 2)", "(3,)"),
        ("gc.ones(2).item()", "item", "(2,)"),
        ("len(x)", "'batch' is dynamic"),
    ],
    gc.DTypeError: [
        ("x & 1", "bitwise_and", "float32"),
        ("~x", "invert", "float32"),
        ("-(x > 0)", "negative", "bool"),
        ("x.bitcast('int8')", "bitcast", "float32", "int8"),
        ("w[w]", "index", "float32"),
        ("ids.at[0].set(1.5)", "at.set", "float32", "int64"),
        ("gc.attention(w, w, w, ids)", "attention", "int64", "bool mask"),
        ("x.sum(1.0)", "sum", "1.0"),
        ("x.reshape(1.5, -1)", "reshape", "1.5"),
        ("gc.repeat(w, np.array([1.0, 2.0]), 1)", "repeat", "integer"),
        ("gc.repeat(w, w[0], 1)", "repeat", "integer"),
        ("gc.zeros(w[0, 0])", "a size", "integer"),
        ("w[: w[0, 0]]", "bound", "integer"),
        ("x + b'1'", "add", "b'1'"),
        ("gc.exp('one')", "exp", "'one'"),
        ("ids.set([0.5] * 4)", "'ids'", "int64", "float64"),
        ("gc.random.normal(2, dtype='int32')", "normal", "int32"),
    ],
    gc.IndexRangeError: [
        ("w[4]", "index: 4", "(4, 2)"),
        ("x[0, -4]", "index: -4", "axis 1"),
        ("x[x.shape[0]]", "index: batch"),
        ("w[0, 0, 0]", "3 indices", "2 axes"),
        ("w[..., ...]", "..."),
    ],
    # Habits from eager arrays are answered with the way that works.
    gc.UsageError: [
        ("1 if x.sum() > 0 else 2", "gc.where", ".item()"),
        ("x.__setitem__(0, 1)", "x.at[index].set(values)"),
        ("x.transpose(0, 1)", "swapaxes(0, 1)"),
        ("cube.transpose(-1, -2)", "swapaxes(-1, -2)"),
        ("x.mean(0, 'float64')", "mean", "keepdims", "astype"),
        ("w.split(2)", "gc.split"),
        ("gc.take(w, ids > 0)", "take", "x[mask]"),
        ("(x + 1).set(0)", "leaf", "realize()"),
        ("gc.Tensor()", "gc.tensor"),
        ("gc.input((2, 3), 'float32')", "name", "(2, 3)"),
        ("gc.gelu(x, approximate='fast')", "gelu", "'fast'"),
        ("gc.pad(w, 1, 'mean')", "pad", "'mean'"),
    ],
}


@pytest.mark.parametrize(
    ("error", "source", "parts"),
    [pytest.param(error, line, parts, id=line) for error, rows in REFUSED.items() for line, *parts in rows],
)
def test_it_is_refused_where_it_is_written(error, source, parts):
    with pytest.raises(error) as raised:
        eval(source, dict(NAMES))
    assert [part for part in parts if part not in str(raised.value)] == []


def test_each_error_is_also_the_matching_built_in():
    pairs = [(gc.ShapeError, ValueError), (gc.DTypeError, TypeError), (gc.IndexRangeError, IndexError)]
    assert all(issubclass(error, gc.GraphcError) and issubclass(error, built_in) for error, built_in in pairs)


def test_a_bad_index_points_to_the_line_that_used_it():
    picked = gc.ones(2)[gc.tensor([0, 5])]
    with pytest.raises(gc.IndexRangeError, match=r"index 5 .* -2 to 1 \(built at .*test_errors\.py:\d+"):
        picked.numpy()
