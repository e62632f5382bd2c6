"""`explain(html=...)`: one page that needs no network. Its script draws it from data, as text alone."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from graphc.passes.engine import Firing
from graphc.passes.trace import Trace
from graphc.report.lines import short_place
from graphc.report.outline import Row, kernel_rows, written_rows
from graphc.report.repeats import find_repeats
from graphc.runtime.compilation import Compilation


def _column(rows: Sequence[Row]) -> dict[str, Any]:
    return {"rows": rows, "repeats": [found._asdict() for found in find_repeats([x.signature for x in rows])]}


def _rules(firings: Sequence[Firing]) -> list[dict[str, Any]]:
    places: dict[str, Counter[str]] = {}
    for firing in firings:
        places.setdefault(firing.rule, Counter())[short_place(firing.origin)] += 1
    return [{"name": name, "count": at.total(), "places": list(at)} for name, at in places.items()]


def as_html(
    written: Trace,
    trace: Trace,
    compilation: Compilation,
    names: Sequence[str],
    users_firings: Sequence[Firing],
) -> str:
    """`written` is from before the user's rules, and `trace` from after them. `names` are the outputs'."""
    plan = compilation.plan
    sources: dict[str, int] = {}
    data = {
        "device": compilation.recipe.device.name,
        "memory": str(plan.peak_memory),
        "rules": _rules([*users_firings, *compilation.firings(trace)]),
        "written": _column(written_rows(written, names)),
        "compiled": _column(kernel_rows(plan, compilation.origins(trace), trace, names)),
        "kernels": len({launch.kernel for launch in plan.launches}),
        "sourceOfLaunch": [
            sources.setdefault(compilation.executable.source(at), len(sources))
            for at in range(len(plan.launches))
        ],
        "sources": list(sources),
    }
    page, style, script = (
        (files("graphc.report") / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # Without a "<", no name can end the element that holds the data.
    text = json.dumps(data, default=vars, separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(style=style, data=text, script=script)
