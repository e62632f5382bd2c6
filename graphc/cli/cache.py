"""Show or clear the cache of compiled kernels."""

from __future__ import annotations

import argparse

from graphc.backends import disk_cache
from graphc.cli.terminal import Answer


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    parser.add_argument("--clear", action="store_true", help="the same as `clear`")


def answer(options: argparse.Namespace) -> Answer:
    folder, limit, before = disk_cache.folder(), disk_cache.limit(), disk_cache.usage()
    facts = {"folder": folder, "limit": limit}
    amount = f"{before.entries} entries, {before.bytes / 1e6:.1f} MB"
    if options.clear or options.action == "clear":
        disk_cache.clear()
        return Answer(
            f"Removed {amount}, from {folder}",
            facts | disk_cache.usage()._asdict() | {"removed": before.entries},
        )
    return Answer(f"{folder}: {amount} of at most {limit / 1e6:.0f} MB", facts | before._asdict())
