"""Train a character-level GPT on a text file, and write a sample in its manner.

    python examples/train_gpt.py book.txt
    python examples/train_gpt.py book.txt --checkpoint book.safetensors    # run it again to resume
    mpiexec -n 2 python examples/train_gpt.py book.txt

Without a file it learns from Python's own help pages. It needs the `examples` extra, and `mpi` for mpiexec.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import training_tools as tools
from gpt import GPT, Config
from mistakes import Mistake, read_text
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import graphc as gc
from graphc.optim import lr_scheduler

HEAD_WIDTH = 32
REPORT_EVERY = 100  # steps between evaluations, and between checkpoints
HELD_OUT_WINDOWS = 128


def training_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    return read_text(path)


def windows(tokens: NDArray[Any], context: int, stride: int = 1) -> dict[str, NDArray[Any]]:
    """Stretches of the text, each with the characters that come next. They are views, not copies."""
    rows = sliding_window_view(tokens, context + 1)[::stride]
    return {"ids": rows[:, :-1], "targets": rows[:, 1:]}


def split(tokens: NDArray[Any], context: int) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]:
    """Windows to train on, and windows from the last tenth to evaluate on."""
    if len(tokens) < 2 * (context + 1):
        raise Mistake(
            f"the text has {len(tokens)} characters, but --context {context} needs {2 * (context + 1)}"
        )
    kept_back = max(len(tokens) // 10, context + 1)
    stride = max(context, kept_back // HELD_OUT_WINDOWS)
    return windows(tokens[:-kept_back], context), windows(tokens[-kept_back:], context, stride)


def optimizer_for(model: GPT, lr: float) -> gc.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    return gc.optim.AdamW(groups, lr, betas=(0.9, 0.99))


def warm_cosine(optimizer: gc.optim.Optimizer, steps: int) -> lr_scheduler.SequentialLR:
    warm_up, lowest = max(steps // 20, 1), optimizer.lr / 10
    rise = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=warm_up)
    fall = lr_scheduler.CosineAnnealingLR(optimizer, max(steps - warm_up, 1), lowest)
    return lr_scheduler.SequentialLR(optimizer, [rise, fall], [warm_up])


def sample(model: GPT, alphabet: str, prompt: str, length: int, device: str) -> str:
    logits = model.eval()(gc.input("ids", (1, "seq"), "int64"))
    draw = gc.compile(gc.random.categorical(logits[0, -1] / 0.8), device)
    ids = [alphabet.index(character) for character in prompt]
    for _ in range(length):
        ids.append(int(draw(ids=[ids[-model.config.context :]])))
    return "".join(alphabet[number] for number in ids)


def train(options: argparse.Namespace) -> None:
    world = gc.distributed.init()
    leads, device = world.rank == 0, world.device(options.device)
    say = print if leads else lambda _: None

    text = training_text(options.text)
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    alphabet = "".join(map(chr, codes))
    seen, unseen = split(tokens, options.context)
    if unknown := sorted(set(options.prompt) - set(alphabet)):
        raise Mistake(f"the prompt has characters that the text lacks: {''.join(unknown)!r}")
    if options.width % HEAD_WIDTH:
        raise Mistake(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head, not {options.width}")

    gc.manual_seed(options.seed)
    heads = options.width // HEAD_WIDTH
    config = Config(len(alphabet), options.context, options.layers, options.width, heads, options.dropout)
    model = GPT(config, options.seed)
    world.broadcast(model)
    optimizer = optimizer_for(model, options.lr)
    schedule = warm_cosine(optimizer, options.steps)
    batches = gc.Batches(seen, options.batch)
    count = sum(int(parameter.size) for parameter in model.parameters())
    say(f"{len(text):,} characters of {len(alphabet)} kinds; {count:,} parameters; ranks: {world.size}")

    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "batches": batches, "schedule": schedule}
    curves: dict[str, tools.Curve] = {"training batch": [], "held out": []}
    if options.checkpoint and options.checkpoint.exists():
        saved = gc.load_checkpoint(options.checkpoint, **parts)
        if saved.get("alphabet") != alphabet:
            raise Mistake(f"{options.checkpoint} was trained on another text; name a new checkpoint")
        curves = saved["curves"]
        say(f"resuming after step {schedule.last_epoch}")

    ids, targets = (gc.input(name, ("batch", "seq"), "int64") for name in seen)
    loss = model.train().loss(ids, targets)
    loss = gc.autocast(loss) if options.bfloat16 else loss
    step = gc.distributed.DataParallel(loss, optimizer, weight=targets.size, max_norm=1.0, device=device)
    evaluate = gc.compile(model.eval().loss(ids, targets), device, threads=world.threads)

    with tools.progress(shown=leads) as bar:
        task = bar.add_task("Training", total=options.steps, completed=schedule.last_epoch, note="")
        for number in range(schedule.last_epoch + 1, options.steps + 1):
            latest = step(world.shard(next(iter(batches))))
            if not np.isfinite(latest):
                raise Mistake(f"the loss is {latest} at step {number}; try a lower --lr")
            schedule.step()
            curves["training batch"].append((number, latest))
            bar.update(task, advance=1, note=f"loss {latest:.3f}")
            if leads and (number % REPORT_EVERY == 0 or number == options.steps):
                curves["held out"].append((number, float(evaluate(unseen))))
                print(f"step {number}: training loss {latest:.4f}, held out {curves['held out'][-1][1]:.4f}")
                if options.checkpoint:
                    gc.save_checkpoint(options.checkpoint, **parts, alphabet=alphabet, curves=curves)
    if leads:
        source = options.text.name if options.text else "Python's help pages"
        tools.plot_losses(curves, f"A character-level GPT on {source}", options.plot)
        print("\n" + sample(model, alphabet, options.prompt or text[0], options.sample, device))


if __name__ == "__main__":
    parser = tools.parser(__doc__, plot="gpt_loss.png")
    parser.add_argument("text", type=Path, nargs="?", help="a UTF-8 text file")
    for flag, default, meaning in (
        ("--steps", 1000, "training steps"),
        ("--batch", 16, "windows in a step, over all ranks"),
        ("--context", 64, "characters in a window"),
        ("--layers", 4, "transformer blocks"),
        ("--width", 128, "features of a character"),
        ("--sample", 400, "characters to write"),
    ):
        parser.add_argument(flag, type=tools.positive, default=default, help=f"{meaning} (%(default)s)")
    parser.add_argument("--lr", type=float, default=3e-3, help="the highest learning rate (%(default)s)")
    parser.add_argument("--dropout", type=float, default=0.0, help="its probability (%(default)s)")
    parser.add_argument("--bfloat16", action="store_true", help="for products; it pays on a GPU")
    parser.add_argument("--prompt", default="", help="how the sample starts")
    parser.add_argument("--checkpoint", type=Path, help=f"saved every {REPORT_EVERY} steps, and resumed from")
    tools.run(train, parser)
