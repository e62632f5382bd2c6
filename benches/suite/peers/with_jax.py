"""JAX under `jit`. It reads no ONNX, so this traces the few ops that the suite's models have."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import platformdirs
from harness import Contender
from jax import lax
from onnx.reference import ReferenceEvaluator

from suite.peers import Forms, Unsupported
from suite.work import Work

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("graphc") / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _pairs(pads: Any) -> list[tuple[int, int]]:
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :]))


def _conv(x: Any, w: Any, bias: Any = 0, *, strides: Any, pads: Any, group: int, **_: Any) -> Any:
    """Channels last; XLA cancels the transposes between two layers."""
    x, w, layouts = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w, strides, _pairs(pads), None, None, layouts, group)
    return (y + bias).transpose(0, 3, 1, 2)


def _max_pool(x: Any, *, kernel_shape: Any, strides: Any, pads: Any, **_: Any) -> Any:
    padding = [(0, 0), (0, 0), *_pairs(pads)]
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, *kernel_shape), (1, 1, *strides), padding)


def _layer_norm(x: Any, weight: Any, bias: Any, *, epsilon: float, **_: Any) -> Any:
    return jax.nn.standardize(x, epsilon=epsilon) * weight + bias


def _reduce(
    function: Any, x: Any, given: Any = None, *, axes: Any = None, keepdims: int = 1, **_: Any
) -> Any:
    return function(x, tuple(axes or given.tolist()), keepdims=bool(keepdims))


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any = None) -> Any:
    cuts = dict(zip(axes % x.ndim, map(slice, starts, ends, [1] * len(axes) if steps is None else steps)))
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))]


_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name.lower()) for name in ("Abs", "Add", "Clip", "IsNaN", "MatMul", "Pow", "Sqrt")},
    **{"Tanh": jnp.tanh, "Where": jnp.where, "Sub": jnp.subtract, "Mul": jnp.multiply, "Div": jnp.divide},
    **{"Erf": lax.erf, "Relu": jax.nn.relu, "Conv": _conv, "MaxPool": _max_pool, "Slice": _slice},
    "Cast": lambda x, to: x.astype(onnx.helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Concat": lambda *parts, axis: jnp.concat(parts, axis=axis),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "Gelu": lambda x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": lambda x, w, bias=0, transB=0, **_: x @ (w.T if transB else w) + bias,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "Pad": lambda x, pads, *_, **__: jnp.pad(x, _pairs(pads)),
    "ReduceMean": partial(_reduce, jnp.mean),
    "ReduceSum": partial(_reduce, jnp.sum),
    "Reshape": lambda x, shape, **_: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Softmax": jax.nn.softmax,
    "Split": lambda x, axis, num_outputs: jnp.split(x, num_outputs, axis),
    "Transpose": lambda x, perm=None: jnp.transpose(x, perm),
    "Unsqueeze": lambda x, given=None, axes=None: jnp.expand_dims(x, tuple(axes or given.tolist())),
}


def _traced(model: onnx.ModelProto, inputs: dict[str, Any]) -> Any:
    """What does not depend on the inputs' values, such as a shape, is worked out in NumPy."""
    values = {"": None, **{w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer}, **inputs}
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    for node in model.graph.node:
        operands = [values[name] for name in node.input]
        if any(isinstance(operand, jax.Array) for operand in operands):
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            results = _OPS[node.op_type](*operands, **attributes)
        else:
            outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
            graph = onnx.helper.make_graph([node], "constant", [], outputs)
            results = ReferenceEvaluator(graph, opsets).run(None, dict(zip(node.input, operands)))
        values.update(zip(node.output, results if isinstance(results, list) else [results]))
    return values[model.graph.output[0].name]


def forms(work: Work, options: Namespace) -> Forms:
    first, *others = work.calls()
    if others:
        raise Unsupported("it would compile each length anew")

    def compiled() -> Contender:
        inputs = jax.device_put(first)
        # The weights become arguments: as constants, they would be copied into the code.
        traced = jax.make_jaxpr(partial(_traced, onnx.load_from_string(work.onnx(work.attentions[0]))))(
            inputs
        )
        forward = jax.jit(lambda weights, inputs: jax.core.eval_jaxpr(traced.jaxpr, weights, *inputs)[0])
        arguments = jax.device_put([np.asarray(weight) for weight in traced.consts]), jax.tree.leaves(inputs)
        return Contender(lambda: forward(*arguments).block_until_ready())

    return {"": compiled}
