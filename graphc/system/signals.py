"""Signals, and the keys that a terminal turns into them."""

from __future__ import annotations

import signal
import sys
from typing import Any

if sys.platform == "win32":
    INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK
    DEAF_TO_CTRL_C: dict[str, Any] = {"creationflags": 0x200}  # CREATE_NEW_PROCESS_GROUP
    END_OF_INPUT = "Ctrl-Z and Enter"
else:
    # Those whose handlers commonly raise, or save a checkpoint.
    INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGALRM
    DEAF_TO_CTRL_C: dict[str, Any] = {"process_group": 0}  # options of `Popen`
    END_OF_INPUT = "Ctrl-D"
