"""Train a small CNN on scikit-learn's 8 x 8 images of digits, and score it on a fifth that it never saw.

    python examples/train_digits.py

It needs the `examples` extra.
"""

from __future__ import annotations

import argparse

import numpy as np
import training_tools as tools

import graphc as gc
from graphc import nn


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )


def train(options: argparse.Namespace) -> None:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        (digits.images[:, None] / 16).astype(np.float32),
        digits.target,
        test_size=0.2,
        random_state=0,
        stratify=digits.target,
    )
    gc.manual_seed(options.seed)
    model = network()
    batches = gc.Batches({"images": seen, "labels": seen_labels}, batch_size=64)
    optimizer = gc.optim.AdamW(model.parameters(), lr=5e-3)
    steps = options.epochs * len(batches)
    schedule = gc.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    images, labels = gc.input("images", ("batch", 1, 8, 8)), gc.input("labels", ("batch",), "int64")
    loss = nn.cross_entropy(model.train()(images), labels)
    step = gc.compile(loss, options.device, updates=optimizer.updates(loss))
    logits = model.eval()(images)
    evaluate = gc.compile(
        (nn.cross_entropy(logits, labels), (logits.argmax(-1) == labels).sum()), options.device
    )

    training: tools.Curve = []
    held_out: tools.Curve = []
    with tools.progress() as bar:
        task = bar.add_task("Training", total=steps, note="")
        for epoch in range(1, options.epochs + 1):
            for batch in batches:
                training.append((len(training) + 1, float(step(batch))))
                schedule.step()
                bar.update(task, advance=1, note=f"loss {training[-1][1]:.3f}")
            error, right = evaluate(images=unseen, labels=unseen_labels)
            held_out.append((len(training), float(error)))
            print(f"epoch {epoch:2}: held-out loss {error:.4f}, accuracy {right / len(unseen):.1%}")
    print(f"held-out accuracy: {right / len(unseen):.1%} ({right} of {len(unseen)} images)")
    tools.plot_losses(
        {"training batch": training, "held out": held_out}, "A CNN on digits", options.plot, "log"
    )


if __name__ == "__main__":
    parser = tools.parser(__doc__, plot="digits_loss.png")
    parser.add_argument(
        "--epochs", type=tools.positive, default=10, help="passes over the images (%(default)s)"
    )
    tools.run(train, parser, "sklearn")
