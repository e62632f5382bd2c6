"""The gain from two threads to many, beside ONNX Runtime's and a bare loop's.

A shared machine's cores come and go, so all counts of threads take their turns in every round.
"""

from __future__ import annotations

import argparse
import statistics

import harness
import numpy as np
from suite.peers import bare_loop, with_graphc, with_onnxruntime
from suite.rows import CPU_ROWS, MODELS

_FEW = 2
_WORKS = {row.name: row.work for row in CPU_ROWS if row.section == MODELS}


def bench(options: argparse.Namespace) -> None:
    counts = _FEW, options.threads
    for row in options.rows:
        work, sides = _WORKS[row], dict[str, list[harness.Contender]]()
        settings = [argparse.Namespace(threads=count, device="cpu") for count in counts]
        for name, library in ("graphc", with_graphc), ("ONNX Runtime", with_onnxruntime):
            forms = [library.forms(work, own) for own in settings]
            made = [[own[form]() for own in forms] for form in (forms[0] if name != "graphc" else [""])]
            sides[name] = min(made, key=lambda pair: min(harness.turn(pair[1].run, 0) for _ in range(3)))
        outputs = {f"{name} {at}": x.run() for name, pair in sides.items() for at, x in enumerate(pair)}
        harness.check({name: np.ravel(output) for name, output in outputs.items()}, work.tolerance)
        sides["a bare loop"] = [bare_loop.forms(work, own)[""]() for own in settings]
        rounds = [
            {
                name: [harness.turn(x.run, harness.pause_on("cpu")) for x in pair]
                for name, pair in sides.items()
            }
            for _ in range(options.runs)
        ]
        times = {name: [statistics.median(x[name][at] for x in rounds) for at in (0, 1)] for name in sides}
        table = harness.table(row, "", *(f"ms on {count}" for count in counts), "gain", "speed")
        for name, (few, many) in times.items():
            figures = f"{few * 1e3:.1f}", f"{many * 1e3:.1f}", f"{few / many:.2f}"
            table.add_row(name, *figures, f"{times['ONNX Runtime'][1] / many:.2f}")
        harness.console.print(table)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    rows = ["chain-1024", "minilm-32x128", "resnet50-8"]
    parser.add_argument("--rows", nargs="+", choices=_WORKS, default=rows, metavar="ROW", help="of run.py")
    parser.add_argument("--runs", type=harness.positive, default=9, help="timed rounds")
    harness.start(bench, parser)
