"""Compile a model into the kernel cache, and save it as a program that needs no onnx package."""

from __future__ import annotations

import argparse

from graphc.cli.explain import description
from graphc.cli.options import add_model, path
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step
from graphc.weights.kinds import Kind


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--output", "-o", type=path, metavar="FILE", help="the saved program, as in model.graphc"
    )
    parser.set_defaults(saves=[Kind.PROGRAM])


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    program, (interface, facts) = subject.program, description(subject)
    ending = "nothing was saved; pass --output FILE for that"
    if options.output:
        with step(f"writing {options.output}"):
            program.save(options.output)
        size = f", {options.output.stat().st_size:,} bytes" if options.output.is_file() else ""
        ending = f"wrote {options.output}{size}"
    compiled = f"compiled {program.stats.kernels} kernels for {program.device} in {subject.seconds:.2f} s"
    return Answer(
        f"{interface}\n{compiled}\n{ending}",
        facts | {"compile_seconds": subject.seconds, "file": options.output},
    )
