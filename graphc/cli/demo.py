"""Compile a transformer once, and run it at several sizes, optimized against unoptimized."""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import graphc as gc
from graphc.backends import describe_devices, open_device
from graphc.backends.interface import Description

_LAYERS, _WIDTH, _HEADS = 4, 128, 4
_SIZES = ((1, 16), (4, 50), (1, 256))


def _transformer() -> gc.Tensor:
    gc.manual_seed(0)
    layer = gc.nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, activation="gelu", batch_first=True)
    model = gc.nn.TransformerEncoder(layer, _LAYERS)
    model.eval()
    return model.forward(gc.input("x", ("batch", "seq", _WIDTH)))


def _show(y: gc.Tensor, device: Description, console: Console) -> bool:
    """True if optimized and unoptimized agree at every size."""
    console.print(f"\n{device.name}: {device.description}", style="bold")
    with console.status("compiling"):
        begin = time.perf_counter()
        program = gc.compile(y, device.name)
        seconds = time.perf_counter() - begin
    how = "Compiled" if program.stats.compilations else "Loaded from the cache"
    console.print(f"{how} in {seconds:.2f} s, once for every size. Each pair is unoptimized -> optimized.")
    headings = ("batch x seq", "kernels", "ms", "speed-up", "peak MB", "NMSE")
    table = Table(*(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD)
    agree = True
    for batch, seq in _SIZES:
        x = np.random.default_rng(0).standard_normal((batch, seq, _WIDTH), np.float32)
        with console.status(f"comparing with the unoptimized program at {batch} x {seq}"):
            report = gc.compare(y, {"x": x}, device.name)
        plain, fused = report.unoptimized, report.optimized
        table.add_row(
            f"{batch} x {seq}",
            f"{plain.kernels} -> {fused.kernels}",
            f"{plain.seconds * 1e3:.1f} -> {fused.seconds * 1e3:.1f}",
            f"{report.speedup:.1f}x",
            f"{plain.peak_memory / 1e6:.1f} -> {fused.peak_memory / 1e6:.1f}",
            f"{report.nmse:.0e}",
        )
        agree &= report.ok
    console.print(table)
    return agree


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="by default, every compiled device that works")


def run(options: argparse.Namespace, console: Console) -> None:
    if options.device:
        name = open_device(options.device).name
        chosen = [device for device in describe_devices() if device.name == name]
    else:
        chosen = [device for device in describe_devices() if device.name != "reference"]
    console.print(
        f"A transformer encoder with random weights: {_LAYERS} layers, width {_WIDTH}, {_HEADS} heads."
    )
    y = _transformer()
    for device in chosen:
        if device.problem:
            console.print(f"{device.name} is left out: {device.problem}")
        elif not _show(y, device, console):
            sys.exit(f"error: optimized and unoptimized results differ on {device.name}")
    console.print("Optimized and unoptimized results agree at every size.")
