"""Transformed and jitted functions on the CPU, against JAX under jit and PyTorch, eager and compiled."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import harness
import numpy as np
from harness import Contender

import graphc as gc

Library = Any  # the functions that the cases use, under one set of names
_normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)


def _layers(*widths: int) -> list[Any]:
    return [(_normal((a, b)) / a**0.5, _normal(b) / 10) for a, b in pairwise(widths)]


def _mlp(lib: Library, layers: Any, x: Any) -> Any:
    for weight, bias in layers[:-1]:
        x = lib.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _loss(lib: Library, layers: Any, x: Any, y: Any) -> Any:
    return ((_mlp(lib, layers, x) - y) ** 2).mean()


def per_sample(lib: Library, layers: Any, x: Any, y: Any) -> Any:
    return lib.vmap(lib.grad(partial(_loss, lib)), (None, 0, 0))(layers, x, y)


def jacobian(lib: Library, layers: Any, x: Any) -> Any:
    return lib.jacobian(partial(_mlp, lib, layers))(x)


def hessian_vector(lib: Library, layers: Any, direction: Any, x: Any, y: Any) -> Any:
    return lib.jvp(lib.grad(lambda layers: _loss(lib, layers, x, y)), (layers,), (direction,))[1]


def neural_ode(lib: Library, layers: Any, x: Any) -> Any:
    def loss(layers: Any) -> Any:
        slope, h = partial(_mlp, lib, layers), 0.01

        def runge_kutta(y: Any) -> Any:
            a = slope(y)
            b = slope(y + h / 2 * a)
            c = slope(y + h / 2 * b)
            return y + h / 6 * (a + 2 * b + 2 * c + slope(y + h * c))

        return (lib.repeat(runge_kutta, x, 100) ** 2).mean()

    return lib.grad(loss)(layers)


def heat(lib: Library, grid: Any) -> Any:
    def step(u: Any) -> Any:
        around = lib.pad(u)
        return u + 0.2 * (around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:] - 4 * u)

    return lib.repeat(step, grid, 500)


def n_body(lib: Library, places: Any, speeds: Any) -> Any:
    def step(state: Any) -> Any:
        places, speeds = state
        apart = places[None] - places[:, None]
        pull = (apart * lib.rsqrt((apart * apart).sum(-1) + 0.1)[..., None] ** 3).sum(1)
        return places + 0.001 * speeds, speeds + 0.001 * pull

    assert places.shape[1] == 3
    return lib.repeat(step, (places, speeds), 10)


def k_means(lib: Library, points: Any, centres: Any) -> Any:
    def step(centres: Any) -> Any:
        nearest = ((centres * centres).sum(1) - 2 * points @ centres.T).argmin(1)
        members = (nearest[:, None] == lib.arange(centres.shape[0])) * 1.0
        return members.T @ points / (members.sum(0)[:, None] + 1e-9)

    return lib.repeat(step, centres, 20)


def _clusters() -> tuple[Any, ...]:
    centres = _normal((16, 32)) * 3
    return np.tile(centres, (1250, 1)) + _normal((20000, 32)), centres + _normal((16, 32))


_MLP = (784, 256, 256, 10)
CASES: dict[str, tuple[Callable[..., Any], Callable[[], tuple[Any, ...]]]] = {
    "per-sample": (per_sample, lambda: (_layers(*_MLP), _normal((64, 784)), _normal((64, 10)))),
    "jacobian": (jacobian, lambda: (_layers(400, 400, 400, 400), _normal(400))),
    "hvp": (
        hessian_vector,
        lambda: (_layers(*_MLP), _layers(*_MLP), _normal((256, 784)), _normal((256, 10))),
    ),
    "ode": (neural_ode, lambda: (_layers(16, 64, 16), _normal((64, 16)))),
    "heat": (heat, lambda: (_normal((256, 256)),)),
    "n-body": (n_body, lambda: (_normal((1024, 3)), _normal((1024, 3)))),
    "k-means": (k_means, _clusters),
}


def _with_scan(arrays: Any, transforms: Any, control: Any) -> Library:
    return SimpleNamespace(
        **{name: getattr(transforms, name) for name in ("grad", "vmap", "jvp", "jacobian")},
        tanh=arrays.tanh,
        arange=arrays.arange,
        rsqrt=control.rsqrt,
        pad=lambda x: arrays.pad(x, 1),
        repeat=lambda step, x, count: control.scan(lambda x, _: (step(x), None), x, None, count)[0],
    )


def _pytorch(torch: Any, compiled: Callable[[Any], Any]) -> Library:
    def repeat(step: Callable[[Any], Any], x: Any, count: int) -> Any:
        step = compiled(step)
        for _ in range(count):
            x = step(x)
        return x

    return SimpleNamespace(
        **{name: getattr(torch.func, name) for name in ("grad", "vmap", "jvp")},
        **{name: getattr(torch, name) for name in ("tanh", "arange", "rsqrt")},
        jacobian=torch.func.jacrev,
        pad=lambda x: torch.nn.functional.pad(x, (1, 1, 1, 1)),
        repeat=repeat,
    )


def _joined(tree: Any) -> Any:
    parts: list[Any] = []
    gc.tree_map(lambda x: parts.append(np.ravel(np.asarray(x))), tree)
    return np.concatenate(parts)


def race(name: str, options: argparse.Namespace, board: harness.Scoreboard) -> None:
    import jax
    import torch

    function, arguments = CASES[name][0], CASES[name][1]()
    ours = gc.jit(partial(function, _with_scan(gc, gc, gc)), device=options.device, threads=options.threads)
    start = time.perf_counter()
    ours(*arguments)
    print(f"{name}: traced, compiled and called once in {time.perf_counter() - start:.2f} s")
    theirs = jax.jit(partial(function, _with_scan(jax.numpy, jax, jax.lax)))
    placed, tensors = (gc.tree_map(convert, arguments) for convert in (jax.numpy.asarray, torch.from_numpy))
    eager = partial(function, _pytorch(torch, lambda step: step))
    contenders = {
        "graphc": Contender(partial(ours, *arguments), _joined),
        "JAX": Contender(lambda: jax.block_until_ready(theirs(*placed)), _joined),
        "PyTorch": Contender(partial(eager, *tensors), _joined),
    }
    if options.inductor and name != "ode":  # it cannot compile a step inside `torch.func.grad`
        is_loop = name in ("heat", "n-body", "k-means")
        compiled = partial(function, _pytorch(torch, torch.compile)) if is_loop else torch.compile(eager)
        contenders["torch.compile"] = Contender(partial(compiled, *tensors), _joined)
    board.add(name, harness.race(name, contenders, options, 1e-6), 1)


def remat(options: argparse.Namespace) -> None:
    blocks = [gc.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(12)]
    weights, x = gc.nn.ModuleList(blocks).parameters(), _normal((8, 512, 256))

    def program(wrap: Callable[[Any], Any]) -> gc.Program:
        y = gc.input("x", ("batch", "seq", 256))
        for block in blocks:
            y = wrap(block)(y)
        return gc.compile(gc.grad(gc.sin(y).mean(), weights), options.device, threads=options.threads)

    programs = {"plain": program(lambda block: block), "remat": program(gc.remat)}
    contenders = {name: Contender(partial(own, x=x), _joined) for name, own in programs.items()}
    times = harness.race("remat", contenders, options, 1e-8)
    for name, own in programs.items():
        peak = own.peak_memory(batch=8, seq=512) / 2**20
        print(f"12 blocks, {name}: {times[name].median:.2f} s, {peak:.0f} MiB")


def small_call(options: argparse.Namespace) -> None:
    x, function = _normal(100), gc.jit(lambda a, b: a * 2 + b, device=options.device)
    harness.check({"NumPy": x * 3, "graphc": function(x, x)}, 1e-12)
    print(f"a small call: {harness.turn(partial(function, x, x), 0) * 1e6:.1f} µs")


def real_fft(length: int, options: argparse.Namespace) -> None:
    import scipy.fft

    x, settings = _normal((64, length)), {"device": options.device, "threads": options.threads}
    fixed = gc.compile(gc.fft.rfft(gc.input("x", ("rows", length))), **settings)
    calls = {
        "graphc": partial(fixed, x),
        "graphc, any length": partial(gc.jit(gc.fft.rfft, **settings), x),
        "SciPy": partial(scipy.fft.rfft, x, workers=options.threads),
        "SciPy, one thread": partial(scipy.fft.rfft, x),
    }
    times = harness.race(
        "rfft", {name: Contender(call, np.asarray) for name, call in calls.items()}, options, 1e-10
    )
    best = min(time.median for name, time in times.items() if "SciPy" in name)
    for name, own in times.items():
        print(f"rfft of 64 x {length}, {name}: {own.median * 1e3:.3f} ms, ratio {best / own.median:.2f}")


_OTHERS = {"remat": remat, "call": small_call} | {f"rfft-{n}": partial(real_fft, n) for n in (4096, 4099)}


def bench(options: argparse.Namespace) -> None:
    os.environ |= {"NPROC": str(options.threads), "JAX_PLATFORMS": "cpu"}  # XLA sizes its pool by the first
    import torch

    torch.set_num_threads(options.threads)
    board = harness.Scoreboard("Transforms", "calls/s")
    with (
        tempfile.TemporaryDirectory() as os.environ["GRAPHC_CACHE_DIR"],
        warnings.catch_warnings(action="ignore"),
    ):
        for name in options.cases:
            _OTHERS[name](options) if name in _OTHERS else race(name, options, board)
    board.show()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=2, runs=5)
    parser.add_argument(
        "--cases", nargs="+", choices=[*CASES, *_OTHERS], default=[*CASES, *_OTHERS], help=" "
    )
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True, help="as a peer")
    harness.start(bench, parser)
