"""Check a model optimized against unoptimized, and an ONNX file against onnxruntime too."""

from __future__ import annotations

import argparse
from dataclasses import asdict

import graphc as gc
from graphc.cli.call import call_for
from graphc.cli.options import add_checks, add_model, add_report
from graphc.cli.peer import second_opinion
from graphc.cli.subject import Subject
from graphc.cli.terminal import Answer, step


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_checks(parser)
    add_report(parser)


def answer(options: argparse.Namespace) -> Answer:
    subject = Subject(options)
    call = call_for(subject)
    with step("comparing with the unoptimized program"):
        report = gc.compare(subject.program, call.values, tolerance=options.tolerance)
    opinion = second_opinion(subject, call)
    text = str(report) + f"\n\n{opinion}" * subject.is_onnx
    # The outputs go by the names that `run` gives them. Updated leaves follow.
    names = subject.output_names + [row.name for row in report.outputs[len(subject.output_names) :]]
    outputs = [asdict(row) | {"name": name, "ok": row.ok} for name, row in zip(names, report.outputs)]
    facts = {"outputs": outputs, "nmse": report.nmse, "speedup": report.speedup, "onnxruntime": opinion.facts}
    return Answer(text, call.facts | asdict(report) | facts, report.ok and opinion.ok)
