"""Kernels on an NVIDIA GPU: attention against cuDNN, matmul against cuBLAS, and the rest against a copy.

Each side runs one operation on many sets of inputs, and waits once: graphc as one program with dynamic
sizes, PyTorch as a CUDA graph. So launch costs hide behind the work, and inputs do not stay in the cache.
What graphc's Python costs for each further result is measured, and taken off. Products of few rows are too
short for that, so each of those feeds the next, and there is only one result.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import harness
import numpy as np
import torch
from gpu.with_torch import PLACE, captured
from harness import Contender
from suite.peers.with_torch import as_array
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphc as gc

_SECONDS_OF_WORK = 4e-3
_MOST_COPIES = 48
_CHECKED = 1 << 20  # elements at the end of the last output
_CHAINED_PRODUCTS = 384
_CHAINED_WEIGHTS = 12  # used in rotation; together they are several times the cache


@dataclass(frozen=True)
class Case:
    name: str
    shapes: Sequence[tuple[int | str, ...]]
    dims: dict[str, int]
    ours: Callable[..., gc.Tensor]
    theirs: Callable[..., torch.Tensor]
    work: float  # in operations, or in bytes
    rate: float  # a rough one, which only decides how many copies to run


def _attention(width: int, causal: bool, batch: int, tokens: int) -> Case:
    def cudnn(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*qkv, is_causal=causal)

    name = f"{batch} x 16 heads x {tokens} x {width}{', causal' * causal}"
    work = 4 * batch * 16 * tokens**2 * width / (1 + causal)
    shapes, dims = [("batch", 16, "tokens", width)] * 3, {"batch": batch, "tokens": tokens}
    return Case(name, shapes, dims, lambda *qkv: gc.attention(*qkv, causal=causal), cudnn, work, 5e14)


def attention(options: argparse.Namespace) -> list[Case]:
    """16,384 tokens in all, in sequences of each length."""
    lengths = (1024, 2048, 4096, 8192, 16384)
    return [
        _attention(width, causal, 16384 // n, n)
        for width in (64, 128)
        for causal in (False, True)
        for n in lengths
    ]


def _product(m: int, n: int, k: int, name: str = "") -> Case:
    def product(x: Any, weight: Any) -> Any:
        return x @ weight.T

    name = name or f"{m} x {n} x {k}"
    return Case(name, [("m", k), (n, k)], {"m": m}, product, product, 2 * m * n * k, 5e14)


def matmul(options: argparse.Namespace) -> list[Case]:
    """The chain's four products, a large square, and one whose rows straddle cache lines."""
    sizes = [(7200, 2304, 768), (7200, 768, 768), (7200, 3072, 768), (7200, 768, 3072), (4096, 4096, 4096)]
    return [_product(*size) for size in (*sizes, (5001, 1000, 3000))]


def few_rows(options: argparse.Namespace) -> list[Case]:
    """A language model's products. One that widens takes turns with one that narrows, as in an MLP."""
    return [
        _product(m, n, k, f"{m} x {n} x {k}" + ("" if n == k else ", and back"))
        for n, k in ((4096, 4096), (8192, 2048))
        for m in (16, 32, 64, 128, 256, 512)
    ]


def odd_matmul(options: argparse.Namespace) -> list[Case]:
    return [_product(4099, 2051, 1027)]


def bandwidth(options: argparse.Namespace) -> list[Case]:
    """One read and one write of 64M values."""
    functions: dict[str, tuple[Callable[..., gc.Tensor], Callable[..., torch.Tensor]]] = {
        "elementwise": (
            lambda x: gc.relu(x * 1.5 + 0.25) * x - abs(x),
            lambda x: torch.relu(x * 1.5 + 0.25) * x - abs(x),
        ),
        "softmax": (gc.softmax, lambda x: x.softmax(-1)),
        "layer norm": (gc.layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:])),
    }
    nbytes = 2**27 * np.dtype(options.dtype).itemsize
    return [
        Case(f"{name}, rows of {width}", [("rows", width)], {"rows": 2**26 // width}, *pair, nbytes, 3e12)
        for name, pair in functions.items()
        for width in (1024, 4096)
    ]


def _replayed(function: Callable[..., torch.Tensor], sets: Sequence[Sequence[torch.Tensor]]) -> Contender:
    run = captured(lambda: [function(*inputs) for inputs in sets])
    return Contender(run, lambda results: as_array(results[-1].flatten()[-_CHECKED:]))


def _random(shape: Sequence[int], dtype: str, scale: float = 1) -> torch.Tensor:
    return (torch.randn(shape, device=PLACE) * scale).to(getattr(torch, dtype))


def _chained(x: Any, weights: Sequence[Any], count: int) -> Any:
    for step in range(count):
        x = x @ weights[step % len(weights)].T
    return x


@cache
def _seconds_for_a_result(device: str) -> float:
    """From two programs with the same launches: one returns every launch's result, and one only the last."""
    x, *weights = (gc.tensor(np.eye(8, dtype="float32")) for _ in range(_MOST_COPIES + 1))
    every = gc.compile([x @ weight.T for weight in weights], device)
    last = gc.compile(_chained(x, weights, len(weights)), device)
    gaps = [harness.turn(every.realize, 0) - harness.turn(last.realize, 0) for _ in range(5)]
    seconds = max(statistics.median(gaps), 0) / (len(weights) - 1)
    harness.console.print(f"{seconds * 1e6:.1f} µs are taken off for each of graphc's further results")
    return seconds


def _copied(
    values: Sequence[torch.Tensor], case: Case, copies: int, options: argparse.Namespace
) -> list[list[gc.Tensor]]:
    """Sets of inputs that each hold `values`, copied on the device."""
    sources, *sets = (
        [gc.input(f"x{copy}_{at}", shape, options.dtype) for at, shape in enumerate(case.shapes)]
        for copy in range(copies + 1)
    )
    copy = gc.compile(
        (), options.device, updates={x: source for inputs in sets for x, source in zip(inputs, sources)}
    )
    copy({source.name: value.cpu() for source, value in zip(sources, values)})
    return sets


def _race(case: Case, against_copy: bool, options: argparse.Namespace) -> dict[str, float]:
    """The median seconds of one operation, by contender."""
    copies = min(math.ceil(_SECONDS_OF_WORK * case.rate / case.work), _MOST_COPIES)
    sizes = [[case.dims.get(size, size) for size in shape] for shape in case.shapes]  # type: ignore[arg-type]
    first = [_random(shape, options.dtype) for shape in sizes]
    outputs = [case.ours(*inputs) for inputs in _copied(first, case, copies, options)]
    program, sets = gc.compile(outputs, options.device), [[x.clone() for x in first] for _ in range(copies)]
    contenders = {
        "graphc": Contender(
            lambda: program.realize()[-1],
            lambda y: y.numpy().ravel()[-_CHECKED:],
        ),
        "PyTorch": _replayed(case.theirs, sets),
    }
    if against_copy:  # its result is not the others', so it stands in for theirs in the check
        expected = contenders["PyTorch"].read(contenders["PyTorch"].run())
        contenders["copy"] = Contender(_replayed(torch.clone, sets).run, lambda _: expected)
    times = harness.race(case.name, contenders, options, gc.testing.tolerance(options.dtype) * 2)
    seconds = {name: found.median / copies for name, found in times.items()}
    seconds["graphc"] -= _seconds_for_a_result(options.device) * (copies - 1) / copies
    return seconds


@cache
def _chain_of(n: int, k: int, dtype: str, device: str) -> tuple[gc.Program, list[torch.Tensor]]:
    """One program for any number of rows, and its weights, which keep the values' size."""
    shapes = [(n, k), (k, n)] * (_CHAINED_WEIGHTS // 2)
    weights = [_random(shape, dtype, shape[1] ** -0.5) for shape in shapes]
    parameters = [gc.Parameter(weight.cpu()) for weight in weights]
    return gc.compile(
        _chained(gc.input("x", ("m", k), dtype), parameters, _CHAINED_PRODUCTS), device
    ), weights


def _race_chained(case: Case, options: argparse.Namespace) -> dict[str, float]:
    n, k = map(int, case.shapes[1])
    program, weights = _chain_of(n, k, options.dtype, options.device)
    x = _random((case.dims["m"], k), options.dtype)
    placed = gc.tensor(x.cpu()).realize(device=options.device)
    contenders = {
        "graphc": Contender(lambda: program.realize(x=placed), gc.Tensor.numpy),
        "PyTorch": Contender(captured(lambda: _chained(x, weights, _CHAINED_PRODUCTS)), as_array),
    }
    tolerance = 4 * gc.testing.tolerance(options.dtype, whole_model=True)  # it is deeper than a model
    times = harness.race(case.name, contenders, options, tolerance)
    return {name: found.median / _CHAINED_PRODUCTS for name, found in times.items()}


def _summary(ratios: Sequence[float]) -> str:
    return f"geometric mean: {statistics.geometric_mean(ratios):.2f}x; worst: {min(ratios):.2f}x"


def bench(options: argparse.Namespace) -> None:
    if PLACE != "cuda":
        sys.exit("error: PyTorch finds no CUDA device")
    harness.console.print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    torch.set_float32_matmul_precision("highest")
    ratios: dict[str, list[float]] = {}
    for suite in options.suites:
        against_copy, ratios[suite] = suite == "bandwidth", []
        peer, unit, scale = ("copy", "GB/s", 1e9) if against_copy else ("PyTorch", "TFLOP/s", 1e12)
        headings = "graphc µs", f"graphc {unit}", f"{peer} {unit}", "speed"
        table = harness.table(f"{suite}, {options.dtype}", "", *headings)
        for case in SUITES[suite](options):
            seconds = (
                _race_chained(case, options) if suite == "few_rows" else _race(case, against_copy, options)
            )
            ratios[suite].append(seconds[peer] / seconds["graphc"])
            rates = (f"{case.work / seconds[name] / scale:,.0f}" for name in ("graphc", peer))
            table.add_row(case.name, f"{seconds['graphc'] * 1e6:.1f}", *rates, f"{ratios[suite][-1]:.2f}x")
        table.caption = _summary(ratios[suite])
        harness.console.print(table)
    if ratios.keys() >= {"matmul", "few_rows"}:
        harness.console.print(f"matmul and few_rows, {_summary(ratios['matmul'] + ratios['few_rows'])}")


SUITES = {suite.__name__: suite for suite in (attention, matmul, few_rows, odd_matmul, bandwidth)}

if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(device="opencl")
    harness.add_counts(parser, warmups=2, runs=5)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    harness.start(bench, parser)
