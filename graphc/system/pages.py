"""Virtual memory: mapping pages, giving them back, and catching a touch of one that is inaccessible."""

from __future__ import annotations

import mmap
import sys
from typing import Any

from graphc.weak import when_freed

if sys.platform == "win32":
    from graphc.system.windows import pages as _own
else:
    from graphc.system.posix import pages as _own

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

fresh, prefer_huge, discarder = _own.fresh, _own.prefer_huge, _own.discarder
inaccessible, make_accessible, catching_faults = _own.inaccessible, _own.make_accessible, _own.catching_faults


def forgetting(view: Any) -> Any:
    """Takes a new view of an array. If that maps a read-only file, its pages leave the process with it."""
    mapping = view
    while not isinstance(mapping, mmap.mmap | None):
        mapping = mapping.obj if isinstance(mapping, memoryview) else getattr(mapping, "base", None)
    if mapping is not None and memoryview(mapping).readonly:
        when_freed(view, _own.evicter(mapping))
    return view
