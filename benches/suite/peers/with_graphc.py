"""graphc, compiled for dynamic sizes. Its other forms are there to be compared with that one."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from harness import Contender

import graphc as gc
from graphc.nn.basic import linear
from suite.peers import Forms
from suite.work import Chain, Embedding, Model, Work

XP = SimpleNamespace(
    **{name: getattr(gc, name) for name in gc.__all__},
    linear=linear,
    permute_dims=gc.transpose,
    ascontiguousarray=lambda x: x,  # as every result is
)


def _graph(
    work: Work, layers: Any, static: bool = False, dtype: str | None = None, xp: Any = XP
) -> gc.Tensor:
    if isinstance(work, Embedding):
        import embed

        model = embed.MiniLM(embed.Config())
        model.load_state_dict(work.weights(model))
        return model(gc.input("ids", ("batch", "seq"), "int64"), gc.input("mask", ("batch", "seq"), "bool"))
    if isinstance(work, Model):
        return next(iter(gc.onnx.load(work.onnx() if static else work.path).outputs.values()))
    shapes = {name: list(shape) for name, shape in work.shapes().items()}
    for name in () if static else shapes.keys() - {"b"}:
        shapes[name][work.dynamic_axis] = "size"
    inputs = (gc.input(name, shape, work.dtype).astype(dtype or work.dtype) for name, shape in shapes.items())
    return work.forward(xp, layers, *inputs)


def _codes(weight: gc.Tensor) -> tuple[gc.Tensor, gc.Tensor]:
    """int8 codes, and a scale for each output."""
    scales = abs(weight).max(-1) / 127
    return gc.round(weight / scales[:, None]).astype("int8").realize(), scales.realize()


def _integer_linear(x: gc.Tensor, weight: tuple[gc.Tensor, gc.Tensor], bias: gc.Tensor) -> gc.Tensor:
    """As ONNX's dynamic quantization: the input's range, with zero in it, is spread over uint8."""
    (codes, scales), low = weight, gc.minimum(x.min(), 0)
    step = (gc.maximum(x.max(), 0) - low) / 255
    zero = gc.round(-low / step)
    levels = gc.clip(gc.round(x / step) + zero, 0, 255).astype("uint8")
    sums = (levels.astype("int32") - zero.astype("uint8").astype("int32")) @ codes.astype("int32").T
    return sums.astype("float32") * (step * scales) + bias


_INTEGER_XP = SimpleNamespace(**vars(XP) | {"linear": _integer_linear})


def _quantized(weight: gc.Tensor) -> gc.Tensor:
    layer = gc.nn.Linear(1, 1)
    layer.weight = weight
    return gc.nn.quantize(layer, bits=8).weight


def forms(work: Work, options: Namespace) -> Forms:
    layers = [{name: gc.Parameter(weight) for name, weight in layer.items()} for layer in work.layers()]
    calls: list[Any] = work.calls()
    from_host = work.from_host or options.device == "cpu"  # where arrays are on the device already
    if not from_host:
        calls = [{name: gc.tensor(x).realize(device=options.device) for name, x in calls[0].items()}]
    to_host = from_host or work.read_back

    def compiled(graph: gc.Tensor, threads: int = options.threads, math: str = "default") -> gc.Program:
        return gc.compile(graph, options.device, threads=threads, math=math)

    def facts(program: gc.Program) -> dict[str, int]:
        found = {"kernels": program.stats.kernels}
        if isinstance(work, Chain) and program.dims:
            found["peak bytes"] = int(program.peak_memory(size=work.tokens))
            for tokens in (1, 17):  # new sizes must add nothing to the count below
                program(x=np.zeros((1, tokens, work.width), work.dtype))
        return found | {"compilations": program.stats.compilations}

    def whole(
        threads: int = options.threads, layers: Any = layers, math: str = "default", **changes: Any
    ) -> Contender:
        program = compiled(_graph(work, layers, **changes), threads, math)
        call = program if to_host else program.realize
        run = partial(call, calls[0]) if len(calls) == 1 else lambda: [call(inputs) for inputs in calls]
        return Contender(run, facts=partial(facts, program))

    def converted(convert: Any, **changes: Any) -> Contender:
        return whole(layers=[{name: convert(w) for name, w in layer.items()} for layer in layers], **changes)

    def block_by_block() -> Contender:
        *leading, last = (compiled(_graph(work, [layer])) for layer in layers)

        def run() -> object:
            x = calls[0]["x"]
            for program in leading:
                x = program.realize(x=x)
            return last(x=x) if to_host else last.realize(x=x)

        return Contender(run)

    return {
        "": whole,
        "static": partial(whole, static=True),
        "fast math": partial(whole, math="fast"),
        "one thread": partial(whole, threads=1),
        "a sync each block": block_by_block,
        "bfloat16": partial(converted, lambda w: w.astype("bfloat16").realize(), dtype="bfloat16"),
        "int8": partial(converted, lambda w: _codes(w) if w.ndim == 2 else w, xp=_INTEGER_XP),
        "int8-weights": partial(converted, lambda w: _quantized(w) if w.ndim == 2 else w),
    }
