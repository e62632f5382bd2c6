"""Ops that the sweep does not draw, through `gc.from_torch`, against eager PyTorch. Each has three shapes."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

import harness
import op_sweep
import torch

import graphc as gc

# `x` and `y` are floats. `across` and `down` have their shape too, and index their second and first axes.
_OF_MATRICES = """
    x.cumprod(1) | x.cumprod(0) | x.cummax(1) | x.cummax(0) | x.logcumsumexp(1) | x.median(1) | x.median()
    | x.kthvalue(3, 1) | x.quantile(0.3, 1) | x.argsort(dim=1, stable=True) | x.max(1) | x.min(0)
    | x.prod(1) | x.std(0) | x.norm(dim=1) | x.norm(1, dim=0) | (x > 1).any(1) | (x > 1).sum()
    | x.count_nonzero(1) | x.nansum(1) | x.diff() | x.gather(1, across) | x.gather(0, down)
    | x.scatter_add(1, across, y) | x.scatter_add(0, down, y) | x.scatter_reduce(1, across, y, 'amax')
    | x.scatter_reduce(0, down, y, 'mean') | x.index_select(1, across[0]) | x.index_select(0, down[:, 0])
    | x.index_add(0, down[:, 0], y) | x.index_add(1, across[0], y) | x[down, across] | x[y > 1]
    | x.masked_fill(y > 1, 2.0) | x.masked_scatter(y > 1, y) | (x > 1).nonzero()
    | torch.searchsorted(x.sort(1)[0], y) | x.repeat_interleave(3, 1) | x.repeat(2, 2)
    | x.unfold(1, 8, 4).clone() | torch.diag_embed(x[:, :16]) | torch.bincount(across.flatten())
    | torch.unique(across) | torch.isin(across, across[0, :12])
    | torch.cdist(x[:256, :256], y[:256, :256], 1) | F.normalize(x) | F.cosine_similarity(x, y)
    | F.one_hot(across[:, :16] % 10, 10) | F.glu(x) | F.mse_loss(x, y) | F.smooth_l1_loss(x, y)
    | F.binary_cross_entropy_with_logits(x, y / 2) | F.embedding_bag(down[:512, :16], x) | x.lgamma()
    | x.digamma() | torch.erfinv(x / 2) | torch.atan2(x, y) | x.asinh() | torch.special.i0(x)
    | torch.lerp(x, y, 0.3) | x.clamp(0.99, 1.01) | x.to(torch.int32) | x.half() | across // 7
    | across * down + 3 | across.cumsum(1) | across.sort(1)[0] | x.rot90().clone() | x.triu(1) | x @ y[0]
    | x[:, 0] @ y | torch.kron(x[:16, :16], y[:32, :32]) | x.renorm(2, 0, 1.0) | torch.trapezoid(x)
    | torch.isclose(x, y)"""
_OF_IMAGES = """
    F.pad(x, (2, 2, 2, 2), 'reflect') | F.pad(x, (2, 2, 2, 2), 'circular') | F.unfold(x, 3, padding=1)
    | F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1) | F.pixel_unshuffle(x, 2)
    | F.grid_sample(x, (y[:, :2].permute(0, 2, 3, 1) - 1) * 32, align_corners=False) | F.lp_pool2d(x, 2, 2)
    | F.max_pool2d(x, 3, 2, 1, return_indices=True) | F.local_response_norm(x, 5)
    | F.prelu(x, y[0, :, 0, 0]) | F.interpolate(x, scale_factor=0.4, mode='bilinear', antialias=True)
    | F.adaptive_avg_pool2d(x, (5, 9)) | F.interpolate(x[:, None], scale_factor=2, mode='trilinear')
    | F.cross_entropy(x, across[:, 0] % 3) | x.argmax(1) | x.cumsum(2).cumsum(3) | F.normalize(x)
    | x.flip(2, 3) | x.roll((3, 3), (2, 3))"""
_SHAPES = {
    _OF_MATRICES: [(512, 1024), (16, 32768), (32768, 16)],
    _OF_IMAGES: [(4, 32, 64, 64), (1, 3, 400, 500), (8, 256, 14, 14)],
}
_TOLERANCE = 1e-6


def _cases(words: list[str]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for texts, shapes in _SHAPES.items():
        for text in map(str.strip, texts.split("|")):
            if not words or any(word in text for word in words):
                yield from ((text, shape) for shape in shapes)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def ratio_of(text: str, shape: tuple[int, ...], threads: int) -> tuple[float, str]:
    torch.manual_seed(0)
    tensors = {name: 1 + torch.randn(shape) / 100 for name in "xy"}  # so that products stay finite
    tensors |= {"across": torch.randint(shape[1], shape), "down": torch.randint(shape[0], shape)}
    tensors = {name: tensor for name, tensor in tensors.items() if name in compile(text, "", "eval").co_names}
    module = torch.nn.Module()
    module.forward = eval(f"lambda {', '.join(tensors)}: {text}", {"torch": torch, "F": torch.nn.functional})
    program = gc.compile([*gc.from_torch(module, tensors).outputs.values()], threads=threads)
    fed = {name: tensors[name].numpy() for name in program.inputs}
    outputs = {"PyTorch": _first(module(**tensors)).numpy(), f"graphc's {text}": program(fed)[0]}
    harness.check(outputs, _TOLERANCE)
    return op_sweep.raced({"graphc": lambda: program(fed), "PyTorch": lambda: module.forward(**tensors)})


def bench(options: argparse.Namespace) -> None:
    op_sweep.prepare_peers(options.threads)
    results = sorted((*ratio_of(*case, options.threads), *case) for case in _cases(options.words))
    if not results:
        raise SystemExit(f"error: no op has {' or '.join(options.words)} in it")
    for ratio, times, text, shape in results[: options.worst]:
        print(f"{ratio:5.2f}  {text}; {'x'.join(map(str, shape))} ({times})")
    ratios = [ratio for ratio, *_ in results]
    missed, mean = sum(ratio < op_sweep.GOAL for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"{len(ratios)} cases: geometric mean {mean:.2f}, and {missed} under {op_sweep.GOAL}")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("words", nargs="*", help="only ops that have one of these in their text")
    parser.add_argument("--worst", type=int, default=30, help="how many to list")
    harness.start(bench, parser)
