"""Each thread counts the times that it has waited for a device. Back ends count where they wait."""

from __future__ import annotations

import threading


class _Syncs(threading.local):
    count = 0


SYNCS = _Syncs()
