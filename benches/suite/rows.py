"""What the suite measures, and the target of each row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from suite.peers import GPU_PEERS, PEERS
from suite.work import KERNELS, Chain, Embedding, FeedForward, Int8Model, Kernel, Model, Product, Work

FASTEST, BLAS, LIMIT = "fastest peer", "best BLAS", "limit"
TEAMS = {FASTEST: PEERS, BLAS: ("numpy", "torch")}
MODELS, SINGLE, PRODUCTS, OTHERS = "Models", "Single kernels", "Matrix products", "Sizes, threads, start-up"
NARROW_FORMS = ("bfloat16", "int8", "int8-weights")  # graphc's; they have bfloat16's tolerance
MEAN_GOALS = {PRODUCTS: 1.0}  # for the geometric mean of a section's first targets


@dataclass(frozen=True)
class Target:
    """Met if the times named in `slow`, multiplied, are at least `goal` times those in `fast`.

    A name is a team, a library, "library, form", or `LIMIT`. Without a goal, the figure is only reported.
    """

    label: str
    goal: float | None
    slow: tuple[str, ...]
    fast: tuple[str, ...] = ("graphc",)


@dataclass(frozen=True)
class Row:
    name: str
    section: str
    work: Work
    targets: tuple[Target, ...]
    peers: tuple[str, ...] = PEERS
    forms: tuple[str, ...] = ("",)  # graphc's
    # A smaller row. If it was run, those that took over `margin` times its fastest peer's time sit this out.
    qualifier: str | None = None
    margin: float = 3.0
    rounds: int = 3  # at least
    times_start: bool = False  # in new processes, and not the calls that follow


def _ahead(goal: float | None, of: str = FASTEST) -> Target:
    return Target(of, goal, (of,))


def _product(work: Product) -> Row:
    sizes = "x".join(map(str, (work.batch,) * (work.batch > 1) + (work.m, work.n, work.k)))
    name = f"matmul-{sizes}" + "".join(f"-{side}T" for side in work.transposed)
    qualifier = "matmul-512x512x512" if work.flops > 10**9 else None
    return Row(name, PRODUCTS, work, (_ahead(0.8, BLAS),), qualifier=qualifier)


def _against_itself(name: str, work: Work, form: str, target: Target) -> Row:
    return Row(name, OTHERS, work, (target,), peers=(), forms=("", form))


_PRODUCTS = (
    *(Product(side, side, side) for side in (512, 128, 256, 1024, 2048, 4096)),
    *(Product(*sizes) for sizes in ((1, 4096, 4096), (16, 4096, 4096), (4096, 16, 4096), (4096, 4096, 16))),
    Product(64, 64, 16384),
    *(Product(*sizes) for sizes in ((127, 129, 131), (1001, 999, 1003), (197, 3071, 769))),
    *(Product(*sizes) for sizes in ((5003, 769, 61), (5003, 61, 769), (1237, 1403, 911))),
    *(Product(*sizes) for sizes in ((32, 32, 32, 512), (128, 128, 64, 96), (512, 512, 512, 8))),
    *(Product(1024, 1024, 1024, transposed=sides) for sides in ("a", "b")),
    Product(512, 512, 64, 12, "b"),
)
_STREAM = tuple(np.random.default_rng(0).integers(4, 129, 200).tolist())
_CHAIN = (_ahead(1.15), Target("share of peak", 0.8, (LIMIT,)))
_ONNX = (_ahead(1.0, "onnxruntime"),)
_RUNTIMES = ("onnxruntime", "openvino")
_FAST = Target(FASTEST, 1.3, (FASTEST,), ("graphc, fast math",))
_STATIC = Target("static size", 1 / 1.05, ("graphc, static",))
_THREADS = Target("bare loop's gain", 0.95, ("graphc, one thread", "loop"), ("graphc", "loop, one thread"))
_START = (
    Target("torch.compile, cold", 20, ("torch.compile, cold",), ("graphc, cold",)),
    Target("cached against cold", 4, ("graphc, cold",), ("graphc, cached",)),
)

CPU_ROWS = (
    Row("block-1024", MODELS, Chain(1024, blocks=1), (_ahead(None),)),
    Row("chain-1024", MODELS, Chain(1024), _CHAIN, qualifier="block-1024"),
    Row("block-7200", MODELS, Chain(7200, blocks=1), (_ahead(None),), qualifier="block-1024", rounds=2),
    Row("chain-7200", MODELS, Chain(7200), _CHAIN, qualifier="block-7200", margin=1.1, rounds=2),
    Row("minilm-1x128", MODELS, Model("minilm", 1, (128,)), (_ahead(1.2), *_ONNX), qualifier="block-1024"),
    Row("minilm-1x16", MODELS, Model("minilm", 1, (16,)), (_ahead(1.2), *_ONNX), qualifier="minilm-1x128"),
    Row(
        "minilm-32x128", MODELS, Model("minilm", 32, (128,)), (_ahead(1.2), *_ONNX), qualifier="minilm-1x128"
    ),
    Row("minilm-stream", MODELS, Model("minilm", 1, _STREAM), (_ahead(1.2),), qualifier="minilm-1x128"),
    Row("minilm-3x97", MODELS, Model("minilm", 3, (97,)), (_ahead(1.2),), qualifier="minilm-1x128"),
    Row("embed-1x128", MODELS, Embedding("minilm", 1, (128,)), (_ahead(None),), peers=("torch",)),
    Row("resnet50-1", MODELS, Model("resnet50", 1), (_ahead(1.0), *_ONNX)),
    Row("resnet50-8", MODELS, Model("resnet50", 8), (_ahead(1.0),), qualifier="resnet50-1", margin=2),
    Row(
        "fast-resnet50",
        MODELS,
        Model("resnet50", 1),
        (_FAST,),
        forms=("", "fast math"),
        qualifier="resnet50-1",
    ),
    Row("int8-resnet50", MODELS, Int8Model("resnet50", 1), (_ahead(1.0),), _RUNTIMES),
    Row("int8-minilm", MODELS, Int8Model("minilm", 1, (128,)), (_ahead(1.0),), _RUNTIMES),
    Row("vit-1", MODELS, Model("vit", 1), (_ahead(1.0),), qualifier="block-1024"),
    Row("vit-8", MODELS, Model("vit", 8), (_ahead(1.0),), qualifier="vit-1", margin=2),
    Row("mobilenet-1", MODELS, Model("mobilenet", 1), (_ahead(1.0),), qualifier="resnet50-1"),
    Row("feed-forward", MODELS, FeedForward(), (_ahead(1.0, "torch"),)),
    *(Row(name, SINGLE, Kernel(name), (_ahead(1.0),)) for name in KERNELS),
    *map(_product, _PRODUCTS),
    _against_itself("dynamic-chain", Chain(1024), "static", _STATIC),
    _against_itself("dynamic-minilm", Model("minilm", 1, (128,)), "static", _STATIC),
    _against_itself("dynamic-matmul", Product(197, 768, 768), "static", _STATIC),
    replace(_against_itself("threads", Chain(1024), "one thread", _THREADS), peers=("loop",)),
    Row("start", OTHERS, Chain(1024), _START, peers=("torch.compile",), times_start=True),
    *(
        _against_itself(
            kind, Chain(1024, blocks=2), kind, Target("float32", None, ("graphc",), (f"graphc, {kind}",))
        )
        for kind in NARROW_FORMS
    ),
)
_ON_GPU = {
    "chain-7200": Chain(7200),
    **{f"embed-{batch}x128": Embedding("minilm", batch, (128,)) for batch in (1, 32)},
    **{row.name: row.work for row in CPU_ROWS if row.name.startswith(("minilm", "resnet", "vit", "mobile"))},
}
GPU_ROWS = (
    Row(
        "chain-7200-float16", MODELS, Chain(7200, dtype="float16"), (_ahead(1 / 0.75),), GPU_PEERS, rounds=10
    ),
    *(Row(name, MODELS, work, (_ahead(None),), GPU_PEERS, rounds=10) for name, work in _ON_GPU.items()),
)
