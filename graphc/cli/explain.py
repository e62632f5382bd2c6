"""Show what a model became: its kernels, what each fused, the rules that fired, and its memory."""

from __future__ import annotations

import argparse
from typing import Any

from graphc.cli.call import given, spelt
from graphc.cli.options import add_model, add_report, path
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step, table


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--html", type=path, metavar="FILE", help="also write the graph as one page")
    form.add_argument("--source", type=int, metavar="LAUNCH", help="show one kernel's source instead")
    add_report(parser)


def description(subject: Subject) -> tuple[str, dict[str, Any]]:
    """The inputs, the outputs and the memory at the dims that were given: as a table, and as facts."""
    dims = given(subject)[1]
    sides = {"input": subject.inputs, "output": dict(zip(subject.output_names, subject.trace.graph.outputs))}
    rows = [[side, name, x.dtype, x.shape] for side, nodes in sides.items() for name, x in nodes.items()]
    memory = subject.program.peak_memory(dims)
    facts: dict[str, Any] = {
        **subject.facts,
        "dims": dims,
        "kernels": subject.program.stats.kernels,
        "peak_memory": memory,
    }
    for side, nodes in sides.items():
        facts[f"{side}s"] = {name: {"dtype": x.dtype, "shape": x.shape} for name, x in nodes.items()}
    return table(rows) + f"\npeak memory at {spelt(dims)}: {memory} bytes" * bool(dims), facts


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    program, (interface, facts) = subject.program, description(subject)
    if options.source is not None:
        source = program.explain(source=options.source)
        return Answer(source, facts | {"source": source})
    with step("explaining"):
        text = program.explain(html=options.html)
    launches = [{"launch": number, **launch} for number, launch in program.to_networkx().nodes(data=True)]
    return Answer(f"{text}\n\n{interface}", facts | {"launches": launches, "text": text})
