"""What is computed: a formula for the array libraries, and an ONNX model for the rest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import exports
import numpy as np
from numpy.typing import NDArray

import graphc as gc

Arrays = dict[str, NDArray[Any]]
Shape = tuple[int, ...]

EPS = 1e-6


class Work:
    dtype = "float32"
    whole_model = False
    from_host = False  # whether a call takes NumPy arrays and gives one, or leaves both on the device
    read_back = False  # whether the result alone goes to the host
    dynamic_axis = 0  # of the first input; graphc compiles for every size of it
    attentions: tuple[str, ...] = ("",)  # the ways in which `onnx` can write attention
    flops = bytes_read = bytes_written = 0  # the least that a call must do

    @property
    def tolerance(self) -> float:
        return gc.testing.tolerance(self.dtype, whole_model=self.whole_model)

    def shapes(self) -> dict[str, Shape]:
        raise NotImplementedError

    def calls(self) -> list[Arrays]:
        """The inputs of each call. All of them together are timed as one."""
        rng = np.random.default_rng(0)
        drawn = {name: rng.standard_normal(shape, np.float32) for name, shape in self.shapes().items()}
        return [{name: array.astype(self.dtype, copy=False) for name, array in drawn.items()}]

    def layers(self) -> list[Arrays]:
        """The weights."""
        return []

    def forward(self, xp: Any, layers: Any, *inputs: Any) -> Any:
        """The formula, in the array library `xp`."""
        raise NotImplementedError

    def nodes(self, attention: str) -> str:
        """The formula as ONNX text that ends in `y`. The weight `w` of layer 0 is `w_0`, and transposed."""
        raise NotImplementedError

    def onnx(self, attention: str = "") -> bytes:
        import onnx

        kind = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16"}[self.dtype]
        inputs = ", ".join(f"{kind}{list(shape)} {name}" for name, shape in self.shapes().items())
        opset = 23 if attention == "Attention" else 20
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
            f"work ({inputs}) => ({kind}[] y) {{ {self.nodes(attention)} }}"
        )
        for number, layer in enumerate(self.layers()):
            model.graph.initializer.extend(
                onnx.numpy_helper.from_array(weight.T, f"{name}_{number}") for name, weight in layer.items()
            )
        return model.SerializeToString()

    def tiny(self) -> Work:
        """The same work at a size that only shows that it runs."""
        return self


def _layers(count: int, shapes: Mapping[str, Shape], dtype: str) -> list[Arrays]:
    """For each name a weight and its bias. A matrix is `(outputs, inputs)`; a vector is a norm's."""
    rng = np.random.default_rng(1)

    def drawn(shape: Shape, inputs: int, mean: float = 0) -> NDArray[Any]:
        return ((rng.random(shape, np.float32) - 0.5) * (2 / math.sqrt(inputs)) + mean).astype(dtype)

    return [
        {name: drawn(shape, shape[-1], mean=len(shape) == 1) for name, shape in shapes.items()}
        | {f"{name}_bias": drawn(shape[:1], shape[-1]) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def _linear(xp: Any, layer: Any, name: str, x: Any) -> Any:
    return xp.linear(x, layer[name], layer[f"{name}_bias"])


def _linear_nodes(target: str, source: str, name: str, number: int) -> str:
    return f"{target}_ = MatMul({source}, {name}_{number}) {target} = Add({target}_, {name}_bias_{number})\n"


@dataclass(frozen=True)
class Product(Work):
    """`(m, k) @ (k, n)`, both of them inputs. Those named in `transposed` are stored the other way round."""

    m: int
    n: int
    k: int
    batch: int = 1
    transposed: str = ""

    flops = property(lambda self: 2 * self.batch * self.m * self.n * self.k)
    bytes_read = property(lambda self: 4 * self.batch * (self.m + self.n) * self.k)
    bytes_written = property(lambda self: 4 * self.batch * self.m * self.n)
    dynamic_axis = property(lambda self: -1 if "a" in self.transposed else -2)

    def shapes(self) -> dict[str, Shape]:
        sides = {"a": (self.m, self.k), "b": (self.k, self.n)}
        batch = (self.batch,) * (self.batch > 1)
        return {
            name: batch + (side[::-1] if name in self.transposed else side) for name, side in sides.items()
        }

    def forward(self, xp: Any, layers: Any, a: Any, b: Any) -> Any:
        a = a.swapaxes(-1, -2) if "a" in self.transposed else a
        return a @ (b.swapaxes(-1, -2) if "b" in self.transposed else b)

    def nodes(self, attention: str) -> str:
        order = [0, 2, 1] if self.batch > 1 else [1, 0]
        turned = "".join(f"{name}T = Transpose<perm={order}>({name})\n" for name in self.transposed)
        return f"{turned}y = MatMul({', '.join(name + 'T' * (name in self.transposed) for name in 'ab')})"

    def tiny(self) -> Work:
        return replace(self, m=min(self.m, 9), n=min(self.n, 17), k=min(self.k, 8), batch=min(self.batch, 2))


def _ten_ops(xp: Any, _: Any, x: Any, z: Any) -> Any:
    """One expression, so that NumPy reuses its temporaries where it can."""
    return xp.relu(xp.tanh(xp.sqrt(abs(x * z + 0.5)) - x) * 1.5 + z) / 3.0


_TEN_NODES = """
    half = Constant<value_float=0.5>() more = Constant<value_float=1.5>() three = Constant<value_float=3.0>()
    a = Mul(x, z) b = Add(a, half) c = Abs(b) d = Sqrt(c) e = Sub(d, x)
    f = Tanh(e) g = Mul(f, more) h = Add(g, z) i = Relu(h) y = Div(i, three)"""
_SUM_NODES = "axes = Constant<value_ints=[{}]>() y = ReduceSum<keepdims=0>(x, axes)"
_KERNELS = {
    "softmax": (lambda xp, _, x: xp.softmax(x, -1), "y = Softmax(x)"),
    "layer-norm": (
        lambda xp, layers, x: xp.layer_norm(x, layers[0]["norm"], layers[0]["norm_bias"], EPS),
        f"y = LayerNormalization<epsilon={EPS:f}>(x, norm_0, norm_bias_0)",
    ),
    "sum-axis-0": (lambda xp, _, x: x.sum(0), _SUM_NODES.format(0)),
    "sum-axis-1": (lambda xp, _, x: x.sum(1), _SUM_NODES.format(1)),
    "transpose": (lambda xp, _, x: xp.ascontiguousarray(x.T), "y = Transpose(x)"),
    "elementwise": (_ten_ops, _TEN_NODES),
}
KERNELS = tuple(_KERNELS)


@dataclass(frozen=True)
class Kernel(Work):
    """One pass over a square matrix, or over two."""

    name: str
    side: int = 4096

    bytes_read = property(lambda self: 4 * self.side**2 * len(self.shapes()))
    bytes_written = property(lambda self: 4 * self.side ** (1 if self.name.startswith("sum") else 2))

    def shapes(self) -> dict[str, Shape]:
        return dict.fromkeys("xz" if self.name == "elementwise" else "x", (self.side, self.side))

    def layers(self) -> list[Arrays]:
        return _layers(self.name == "layer-norm", {"norm": (self.side,)}, self.dtype)

    def forward(self, xp: Any, layers: Any, *inputs: Any) -> Any:
        return _KERNELS[self.name][0](xp, layers, *inputs)

    def nodes(self, attention: str) -> str:
        return _KERNELS[self.name][1]

    def tiny(self) -> Work:
        return replace(self, side=24)


@dataclass(frozen=True)
class FeedForward(Work):
    """A net of 3, 4 and 2 units on one sample, which times the call and not the arithmetic."""

    def shapes(self) -> dict[str, Shape]:
        return {"x": (1, 3)}

    def layers(self) -> list[Arrays]:
        return _layers(1, {"up": (4, 3), "down": (2, 4)}, self.dtype)

    def forward(self, xp: Any, layers: Any, x: Any) -> Any:
        layer = layers[0]
        return _linear(xp, layer, "down", xp.relu(_linear(xp, layer, "up", x)))

    def nodes(self, attention: str) -> str:
        return _linear_nodes("a", "x", "up", 0) + "b = Relu(a)\n" + _linear_nodes("y", "b", "down", 0)


def _transformer_flops(blocks: int, width: int, tokens: int) -> int:
    """Of the products and of attention, with an MLP of four times the width."""
    return blocks * tokens * (24 * width**2 + 4 * tokens * width)


@dataclass(frozen=True)
class Chain(Work):
    """Pre-norm vision transformer blocks with random weights."""

    tokens: int
    blocks: int = 12
    dtype: str = "float32"
    heads: int = 12
    read_back: bool = False

    whole_model, dynamic_axis = True, 1
    attentions = ("Softmax", "Attention", "MultiHeadAttention")  # the last is ONNX Runtime's own
    width = property(lambda self: 64 * self.heads)
    flops = property(lambda self: _transformer_flops(self.blocks, self.width, self.tokens))

    def shapes(self) -> dict[str, Shape]:
        return {"x": (1, self.tokens, self.width)}

    def layers(self) -> list[Arrays]:
        width = self.width
        shapes = {"norm1": (width,), "qkv": (3 * width, width), "projection": (width, width)}
        shapes |= {"norm2": (width,), "up": (4 * width, width), "down": (width, 4 * width)}
        return _layers(self.blocks, shapes, self.dtype)

    def forward(self, xp: Any, layers: Any, x: Any) -> Any:
        batch, seq, width = x.shape
        for layer in layers:
            normed = xp.layer_norm(x, layer["norm1"], layer["norm1_bias"], EPS)
            packed = _linear(xp, layer, "qkv", normed).reshape(batch, seq, 3, self.heads, 64)
            q, k, v = xp.permute_dims(packed, (2, 0, 3, 1, 4))
            mixed = xp.attention(q, k, v).swapaxes(1, 2).reshape(batch, seq, width)
            x = x + _linear(xp, layer, "projection", mixed)
            normed = xp.layer_norm(x, layer["norm2"], layer["norm2_bias"], EPS)
            x = x + _linear(xp, layer, "down", xp.gelu(_linear(xp, layer, "up", normed), approximate="tanh"))
        return x

    def _attention_nodes(self, attention: str, n: int) -> str:
        parts = f"q{n}, k{n}, v{n}"
        if attention == "MultiHeadAttention":
            return f"mixed{n} = com.microsoft.MultiHeadAttention<num_heads={self.heads}>({parts})\n"
        if attention == "Attention":
            return f"mixed{n} = Attention<q_num_heads={self.heads}, kv_num_heads={self.heads}>({parts})\n"
        return f"""
            qs{n} = Mul(q{n}, scale) qh{n} = Reshape(qs{n}, heads) qt{n} = Transpose<perm=[0,2,1,3]>(qh{n})
            kh{n} = Reshape(k{n}, heads) kt{n} = Transpose<perm=[0,2,3,1]>(kh{n})
            vh{n} = Reshape(v{n}, heads) vt{n} = Transpose<perm=[0,2,1,3]>(vh{n})
            scores{n} = MatMul(qt{n}, kt{n}) shares{n} = Softmax(scores{n}) mt{n} = MatMul(shares{n}, vt{n})
            mh{n} = Transpose<perm=[0,2,1,3]>(mt{n}) mixed{n} = Reshape(mh{n}, merged)\n"""

    def nodes(self, attention: str) -> str:
        text = f"""
            heads = Constant<value_ints=[1, {self.tokens}, {self.heads}, 64]>()
            merged = Constant<value_ints=[1, {self.tokens}, {self.width}]>()
            eighth = Constant<value_float=0.125>() scale = CastLike(eighth, x) x0 = Identity(x)\n"""
        gelu = "com.microsoft.FastGelu" if attention == "MultiHeadAttention" else 'Gelu<approximate="tanh">'
        norm = f"LayerNormalization<epsilon={EPS:f}>"
        for n in range(self.blocks):
            text += f"""
                first{n} = {norm}(x{n}, norm1_{n}, norm1_bias_{n})
                {_linear_nodes(f"packed{n}", f"first{n}", "qkv", n)}
                q{n}, k{n}, v{n} = Split<axis=2, num_outputs=3>(packed{n})
                {self._attention_nodes(attention, n)}
                {_linear_nodes(f"attended{n}", f"mixed{n}", "projection", n)}
                middle{n} = Add(x{n}, attended{n})
                second{n} = {norm}(middle{n}, norm2_{n}, norm2_bias_{n})
                {_linear_nodes(f"wide{n}", f"second{n}", "up", n)}
                active{n} = {gelu}(wide{n})
                {_linear_nodes(f"narrow{n}", f"active{n}", "down", n)}
                x{n + 1} = Add(middle{n}, narrow{n})\n"""
        return text + f"y = Identity(x{self.blocks})"

    def tiny(self) -> Work:
        return replace(self, tokens=8, blocks=min(self.blocks, 2), heads=2)


_IMAGE_FLOPS = {
    "resnet50": 8_178_368_512,
    "mobilenet": 601_548_544,
    "vit": _transformer_flops(12, 768, 197) + 2 * 768 * (196 * 768 + 1000),
}


@dataclass(frozen=True)
class Model(Work):
    """One of `exports.MODELS`, called once for each of `lengths`. An image model has no use for a length."""

    name: str
    batch: int
    lengths: tuple[int, ...] = (0,)

    whole_model = from_host = True
    is_stream = property(lambda self: len(self.lengths) > 1)
    path = property(lambda self: exports.path(self.name))

    @property
    def flops(self) -> int:
        text = sum(_transformer_flops(6, 384, length) for length in self.lengths)
        return self.batch * (text if self.name == "minilm" else _IMAGE_FLOPS[self.name])

    def shapes(self) -> dict[str, Shape]:
        return {name: array.shape for name, array in self.calls()[0].items()}

    def calls(self) -> list[Arrays]:
        return [exports.inputs(self.name, self.batch, length) for length in self.lengths]

    def onnx(self, attention: str = "") -> bytes:
        """With static shapes, unless it is a stream."""
        import onnx

        model = onnx.load(self.path)
        if not self.is_stream:
            shapes = self.shapes()
            for value in model.graph.input:
                for axis, size in zip(value.type.tensor_type.shape.dim, shapes[value.name]):
                    axis.dim_value = size
        return model.SerializeToString()

    def tiny(self) -> Work:
        return replace(
            self, batch=1, lengths=tuple(min(length, 16) - n for n, length in enumerate(self.lengths[:3]))
        )


@dataclass(frozen=True)
class Int8Model(Model):
    """A rounding that falls the other way changes the later ones, so libraries agree only roughly."""

    path = property(lambda self: exports.int8_path(self.name))
    tolerance = 0.02


@dataclass(frozen=True)
class Embedding(Model):
    """The sentence embeddings of examples/embed.py and of transformers, with random weights."""

    def calls(self) -> list[Arrays]:
        return [{"ids": call["input_ids"], "mask": call["attention_mask"] > 0} for call in super().calls()]

    def weights(self, model: Any) -> Arrays:
        """For either library's model, whose weights have the same names."""
        shapes = {name: tuple(weight.shape) for name, weight in sorted(model.state_dict().items())}
        drawn = _layers(1, shapes, self.dtype)[0]
        return {name: drawn[name] - name.endswith("bias") for name in shapes}
