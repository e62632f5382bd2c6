"""Time a GPU's candidate tiles for a model's products, and keep the fastest in the cache."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from graphc.cli.call import call_for
from graphc.cli.options import add_model, add_report
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_report(parser)


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    call = call_for(subject)
    with step("tuning"):
        gains = subject.program.tune(call.values)
    lines = [f"{'kernel':>6} {'tried':>6} {'before, ms':>11} {'after, ms':>11}  choice"]
    for gain in gains:
        times = f"{gain.before * 1e3:>11.4f} {gain.after * 1e3:>11.4f}"
        lines.append(f"{gain.launch:>6} {gain.candidates:>6} {times}  {gain.choice or 'as it was'}")
    if not gains:
        lines = [
            f"Nothing to tune on {subject.program.device} at these sizes: only 16-bit products on "
            "NVIDIA's tensor cores have a choice of tiles. --device chooses the device."
        ]
    return Answer("\n".join(lines), call.facts | {"kernels": list(map(asdict, gains))})
