"""Time each kernel of a model."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from graphc.cli.call import call_for
from graphc.cli.options import add_model, add_report, path
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step

_RUNS = 3  # the first finds caches cold


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--trace", type=path, metavar="FILE", help="write a Chrome trace, for Perfetto")
    add_report(parser)


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    call = call_for(subject)
    with step("profiling"):
        profile = min(
            (subject.program.profile(call.values) for _ in range(_RUNS)), key=lambda run: run.seconds
        )
    if options.trace:
        profile.export_chrome_trace(options.trace)
    facts = {"seconds": profile.seconds, "kernels": list(map(asdict, profile.kernels))}
    return Answer(str(profile), call.facts | facts)
