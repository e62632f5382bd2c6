"""The benchmark suite: graphc beside its peers, each in a process of its own, with outputs checked."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import harness
from suite import results, session
from suite.peers import PEERS
from suite.rows import CPU_ROWS, GPU_ROWS, Row


def _chosen(options: argparse.Namespace) -> list[Row]:
    rows = CPU_ROWS if options.device == "cpu" else GPU_ROWS

    def matches(row: Row, pattern: str) -> bool:
        return fnmatchcase(row.name, pattern) or row.name.startswith(f"{pattern}-")

    for pattern in (*options.rows, *options.skip):
        if not any(matches(row, pattern) for row in rows):
            sys.exit(f"error: no row is named {pattern}; there are {', '.join(row.name for row in rows)}")
    chosen = [
        row
        for row in rows
        if any(matches(row, pattern) for pattern in options.rows or ["*"])
        and not any(matches(row, pattern) for pattern in options.skip)
    ]
    if not chosen:
        sys.exit("error: --skip leaves no row")
    if not options.quick:
        return chosen
    return [
        replace(row, work=row.work.tiny(), targets=tuple(replace(t, goal=None) for t in row.targets))
        for row in chosen
    ]


def bench(options: argparse.Namespace) -> None:
    if options.list:
        for row in _chosen(options):
            print(row.name)
        return
    runs = earlier = results.merge([run for path in options.merge for run in results.load(path)])
    options.output.mkdir(parents=True, exist_ok=True)
    stored, picture = options.output / "results.json", options.output / "chart.png"
    measured = []
    if options.rows or not options.merge:
        options.rounds = options.rounds or (1 if options.quick else None)
        for run in session.measure(_chosen(options), options):
            runs, measured = results.merge([*earlier, run]), [run]
            results.save(runs, stored)  # after each row, so that Ctrl-C loses none
    results.save(runs, stored)
    for table in results.summary(runs):
        harness.console.print(table)
    print(f"wrote {stored}")
    if not options.no_chart:
        from suite import chart

        chart.draw(runs, picture)
        print(f"wrote {picture}")
    session.end(measured)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("rows", nargs="*", help="names, their first words, or patterns with *; or else all")
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="rows to leave out")
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help="to run")
    parser.add_argument("--seconds", type=float, default=4, help="of rounds in a row, beyond the first three")
    parser.add_argument("--rounds", type=harness.positive, help="exactly this many, however long they take")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and one round, to see that it works")
    parser.add_argument(
        "--merge",
        nargs="+",
        type=Path,
        default=[],
        metavar="JSON",
        help="earlier results to keep, the later over the earlier; only rows that are named are run",
    )
    parser.add_argument("--no-chart", action="store_true", help="leave the chart out")
    session.add_options(parser)
    harness.start(bench, parser, peers_here=False)
