"""Kernels on an NVIDIA GPU: attention against cuDNN, matmul against cuBLAS, and the rest against a copy.

Each side runs one operation on many sets of inputs, and waits once: graphc as one program with dynamic
sizes, PyTorch as a CUDA graph. So launch costs hide behind the work, and inputs do not stay in the cache.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import harness
import numpy as np
import torch
from harness import Contender
from suite.peers.with_torch import as_array
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphc as gc

_SECONDS_OF_WORK = 4e-3
_MOST_COPIES = 48
_CHECKED = 1 << 20  # elements at the end of the last output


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


def matmul(options: argparse.Namespace) -> list[Case]:
    """The chain's four products, a large square, and two with odd sizes."""
    sizes = [(7200, 2304, 768), (7200, 768, 768), (7200, 3072, 768), (7200, 768, 3072), (4096, 4096, 4096)]
    sizes += [(4099, 2051, 1027), (5001, 1000, 3000)]
    return [
        Case(
            f"{m} x {n} x {k}",
            [("m", k), (n, k)],
            {"m": m},
            lambda x, w: x @ w.T,
            lambda x, w: x @ w.T,
            2 * m * n * k,
            5e14,
        )
        for m, n, k in sizes
    ]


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
    function(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(*inputs) for inputs in sets]

    def run() -> torch.Tensor:
        graph.replay()
        torch.cuda.synchronize()
        return results[-1]

    return Contender(run, lambda result: as_array(result.flatten()[-_CHECKED:]))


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


def _race(case: Case, against_copy: bool, options: argparse.Namespace) -> dict[str, harness.Times]:
    copies = min(math.ceil(_SECONDS_OF_WORK * case.rate / case.work), _MOST_COPIES)
    sizes = [[case.dims.get(size, size) for size in shape] for shape in case.shapes]  # type: ignore[arg-type]
    first = [torch.randn(shape, device="cuda").to(getattr(torch, options.dtype)) for shape in sizes]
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
    return {name: harness.Times(found.best / copies, found.median / copies) for name, found in times.items()}


def bench(options: argparse.Namespace) -> None:
    harness.console.print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    torch.set_float32_matmul_precision("highest")
    for suite in options.suites:
        against_copy, ratios = suite == "bandwidth", []
        peer, unit, scale = ("copy", "GB/s", 1e9) if against_copy else ("PyTorch", "TFLOP/s", 1e12)
        table = harness.table(f"{suite}, {options.dtype}", "", f"graphc {unit}", f"{peer} {unit}", "speed")
        for case in SUITES[suite](options):
            times = _race(case, against_copy, options)
            rates = [case.work / times[name].median / scale for name in ("graphc", peer)]
            ratios.append(rates[0] / rates[1])
            table.add_row(case.name, *(f"{rate:,.0f}" for rate in rates), f"{ratios[-1]:.2f}x")
        table.caption = f"geometric mean: {statistics.geometric_mean(ratios):.2f}x"
        harness.console.print(table)


SUITES = {suite.__name__: suite for suite in (attention, matmul, bandwidth)}

if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(device="opencl")
    harness.add_counts(parser, warmups=2, runs=5)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    harness.start(bench, parser)
