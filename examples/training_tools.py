"""What the training examples share: options, a progress bar and a loss plot."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from mistakes import mistakes_as_messages
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

Curve = list[tuple[int, float]]  # losses by step


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def seed(text: str) -> int:
    return int(text) % 2**64  # as gc.manual_seed takes it; NumPy refuses a negative one


def plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".png", ".svg", ".pdf") or path.is_dir():
        raise argparse.ArgumentTypeError(f"must name a .png, .svg or .pdf file, not {text}")
    return path


def parser(description: str | None, plot: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--device", help="one of `graphc devices`")
    made.add_argument("--seed", type=seed, default=1, help="for weights, batches and dropout (%(default)s)")
    made.add_argument("--plot", type=plot_path, default=plot, help="where the loss plot goes (%(default)s)")
    return made


def progress(shown: bool = True) -> Progress:
    """A bar whose tasks have a `note` field. It is drawn only on a terminal."""
    console = Console()
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}"),
    )
    return Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal))


def plot_losses(curves: Mapping[str, Curve], title: str, path: Path, scale: str = "linear") -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("-", "o-")):
        axes.plot(*zip(*curve), style, label=name, linewidth=1, markersize=4)
    axes.set(xlabel="step", ylabel="cross-entropy (nats)", yscale=scale)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"loss plot: {path}")


def run(train: Callable[[argparse.Namespace], None], options: argparse.ArgumentParser, *needs: str) -> None:
    chosen = options.parse_args()
    sys.stdout.reconfigure(errors="replace", line_buffering=True)  # type: ignore[union-attr]
    with mistakes_as_messages("examples"):
        for module in ("matplotlib", *needs):  # now, and not after the training
            if importlib.util.find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
        train(chosen)
