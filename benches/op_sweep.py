"""Single ops from a seed, forward and backward, against the faster of eager PyTorch and ONNX Runtime.

It prints the worst ratios, and fails if one is under the goal. ONNX Runtime runs PyTorch's export, forward.
"""

from __future__ import annotations

import argparse
import ctypes
import io
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from random import Random
from types import SimpleNamespace
from typing import Any
from unittest import mock

import harness
import numpy as np
import onnxruntime
import torch
from op_draws import KINDS, Draw

import graphc as gc

GOAL = 0.8
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_WEIGHTS = ("w", "b")
_TOLERANCES = {"float64": 1e-20, "float32": 1e-8, "float16": 1e-4, "bfloat16": 1e-2}
# Rounds, and the seconds of a turn and of the pause before it. A host's slow spells last several turns.
_QUICK, _CAREFUL, _LONG = (1, 0.03), (3, 0.05), (15, 0.05)
_NEAR_THE_GOAL = 0.9
_STALL, _PATIENCE = 3e-3, 5  # seconds, which is less than a time slice; and further tries
_GRAPHC = {"lib": SimpleNamespace(**vars(gc), amax=gc.max, copy=lambda x: x), "F": gc.nn.functional}
_TORCH_WAYS = {
    "sort": lambda x, axis: torch.sort(x, dim=axis, stable=x.requires_grad)[0],
    "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
}
_TORCH = {"lib": SimpleNamespace(**vars(torch) | _TORCH_WAYS), "F": torch.nn.functional}

Call = Callable[[], list[Any]]


def drawn(seed: int) -> tuple[str, Draw]:
    rng = Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    draw = KINDS[kind](rng)
    return kind, replace(draw, is_backward=draw.has_gradient and rng.random() < 0.4)


def _arrays(draw: Draw) -> dict[str, Any]:
    rng, shapes = np.random.default_rng(0), draw.shapes
    arrays = {
        name: rng.standard_normal(shape, "float32").astype(draw.dtype) for name, shape in shapes.items()
    }
    if "topk" in draw.text:  # PyTorch orders ties in any way, and the gradients would then differ
        ranks = rng.permutation(arrays["x"].size).reshape(shapes["x"])
        arrays["x"] = (ranks / ranks.size * 8 - 4).astype(draw.dtype)
    if "ids" in shapes:
        arrays["ids"] = rng.integers(shapes["w"][0] if "w" in shapes else shapes["x"][1], size=shapes["ids"])
    return arrays


def _in_torch(array: Any) -> Any:
    return (
        torch.tensor(array.astype("float32")).bfloat16()
        if array.dtype == gc.bfloat16
        else torch.tensor(array)
    )


def graphc_program(draw: Draw, arrays: dict[str, Any], threads: int) -> gc.Program:
    """Weights in training are inputs, so that no work on them is done ahead. It adds `g` to `arrays`."""
    tensors = {
        name: gc.tensor(x) if name in _WEIGHTS and not draw.is_backward else gc.input(name, x.shape, x.dtype)
        for name, x in arrays.items()
    }
    outputs = [y := eval(draw.text, _GRAPHC | tensors)]
    if draw.is_backward:
        arrays["g"] = np.random.default_rng(1).standard_normal(y.shape, "float32").astype(y.dtype)
        loss = (y * gc.input("g", y.shape, y.dtype)).sum()
        outputs += gc.grad(loss, [x for name, x in tensors.items() if name != "ids"])
    return gc.compile(outputs, threads=threads)


def _pytorch(draw: Draw, arrays: dict[str, Any]) -> Call:
    tensors, code = {name: _in_torch(x) for name, x in arrays.items()}, compile(draw.text, "", "eval")
    names = _TORCH | tensors
    if not draw.is_backward:
        return lambda: [eval(code, names)]
    leaves = [x.requires_grad_() for name, x in tensors.items() if name not in ("ids", "g")]
    given = tensors["g"]

    def owned(gradient: Any) -> Any:
        """One that is only a view of `g` is copied, as `backward` would before a leaf gets it."""
        return gradient.clone() if gradient.data_ptr() == given.data_ptr() else gradient

    return lambda: [y := eval(code, names), *map(owned, torch.autograd.grad(y, leaves, given))]


def exported(module: Any, fed: dict[str, Any], threads: int) -> Call:
    """PyTorch's export of the module, in ONNX Runtime."""
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"), mock.patch("torch._C._jit_onnx_log"):
        torch.onnx.export(
            module, tuple(map(_in_torch, fed.values())), file, input_names=list(fed), dynamo=False
        )
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    session.run(None, fed)
    return lambda: session.run(None, fed)


def _onnxruntime(draw: Draw, arrays: dict[str, Any], threads: int) -> Call:
    fed = {name: x for name, x in arrays.items() if name not in _WEIGHTS}
    weights = {name: _in_torch(x) for name, x in arrays.items() if name in _WEIGHTS}
    module = torch.nn.Module()
    module.forward = lambda *own: eval(draw.text, _TORCH | weights | dict(zip(fed, own)))
    return exported(module, fed, threads)


def _error(expected: list[Any], found: list[Any]) -> float:
    """PyTorch rounds to float16 between a gradient's steps, so it may overflow where graphc does not."""
    errors = []
    for tensor, own in zip(expected, found, strict=True):
        theirs = tensor.detach().double().numpy()
        overflowed = ~(abs(theirs) < 6e4) & (tensor.dtype == torch.float16)
        errors.append(gc.testing.nmse(np.where(overflowed, own, theirs), own))
    return max(errors)


def _seconds(calls: dict[str, Call], rounds: int, length: float) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * rounds:
        time.sleep(length)
        moments = [time.perf_counter()]
        while len(moments) < 4 or moments[-1] < moments[0] + length:
            call()
            moments.append(time.perf_counter())
        samples[name].append(statistics.median(np.diff(moments)))
    return {name: statistics.median(own) for name, own in samples.items()}


def _has_stalled(call: Call, seconds: float) -> bool:
    """Linux may leave PyTorch's spinning threads on one core for a while. Then one alone is far quicker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    alone = _seconds({"": call}, 1, 0)[""]
    torch.set_num_threads(threads)
    return seconds > 2 * alone


def raced(calls: dict[str, Call]) -> tuple[float, str]:
    """The ratio, and the times. A low one is measured again at more length, and the last figure stands."""
    times = _seconds(calls, *(care := _QUICK))
    for bound, longer in ((1, _CAREFUL), (_NEAR_THE_GOAL, _LONG)):
        if min(times.values()) < bound * times["graphc"]:
            times = _seconds(calls, *(care := longer))
    for _ in range(_PATIENCE):
        if times["PyTorch"] < _STALL or not _has_stalled(calls["PyTorch"], times["PyTorch"]):
            break
        times = _seconds(calls, *max(care, _CAREFUL))
    peer = min(times.keys() - {"graphc"}, key=times.__getitem__)
    return times[peer] / times["graphc"], f"{times['graphc'] * 1e3:.3g} ms, {peer} {times[peer] * 1e3:.3g}"


def ratio_of(draw: Draw, threads: int) -> tuple[float, str]:
    program = graphc_program(draw, arrays := _arrays(draw), threads)
    fed = {name: arrays[name] for name in program.inputs}
    calls = {"graphc": lambda: program(fed), "PyTorch": _pytorch(draw, arrays)}
    if not draw.is_backward and draw.dtype != "bfloat16":
        with suppress(Exception):  # not every op exports, or has a kernel in every dtype
            calls["ONNX Runtime"] = _onnxruntime(draw, arrays, threads)
    if not (error := _error(calls["PyTorch"](), calls["graphc"]())) <= _TOLERANCES[draw.dtype]:
        return 0, f"WRONG: NMSE {error:.1e}"
    return raced(calls)


def prepare_peers(threads: int) -> None:
    torch.set_num_threads(threads)
    with suppress(AttributeError, TypeError):  # glibc's, so that the peers do not wait for fresh pages
        for setting in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(*setting)


def bench(options: argparse.Namespace) -> None:
    prepare_peers(options.threads)
    results = []
    for seed in options.seeds or range(options.first, options.first + options.draws):
        kind, draw = drawn(seed)
        if kind in options.kinds:
            ratio, times = ratio_of(draw, options.threads)
            results.append((ratio, f"{ratio:5.2f}  seed {seed}: {draw} ({times})"))
            if ratio < GOAL:
                print(results[-1][1], file=sys.stderr, flush=True)
    ratios = [ratio for ratio, _ in results]
    print(*(line for _, line in sorted(results)[: options.worst]), sep="\n")
    missed, mean = sum(ratio < GOAL for ratio in ratios), statistics.geometric_mean(filter(None, ratios))
    print(f"{len(ratios)} draws: geometric mean {mean:.2f}, and {missed} under {GOAL}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("seeds", nargs="*", type=int, help="these draws alone")
    add("--draws", type=harness.positive, default=500, help="how many seeds")
    add("--first", type=int, default=0, help="the first of them")
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="leave out the others")
    add("--worst", type=int, default=20, help="how many to list")
    harness.start(bench, parser)
