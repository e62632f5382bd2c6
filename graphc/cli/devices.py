"""List this machine's devices, and why any of them does not work."""

from __future__ import annotations

import argparse

from rich.console import Console
from rich.table import Column, Table

from graphc.backends import describe_devices


def run(options: argparse.Namespace, console: Console) -> None:
    table = Table(Column("device", no_wrap=True), Column("what it is", overflow="fold"), "tier", box=None)
    for device in describe_devices():
        problem = f"\nnot usable: {device.problem}" if device.problem else ""
        table.add_row(device.name, device.description + problem, device.tier)
    console.print(table)
