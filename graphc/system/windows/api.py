"""Windows' own libraries. These handles are graphc's, so that no other package sees the types set on them."""

from __future__ import annotations

import ctypes
from typing import Any

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


def declared(function: Any, result: Any, *arguments: Any) -> Any:
    """Without its types, ctypes would cut a function's addresses to 32 bits."""
    function.restype, function.argtypes = result, arguments
    return function


def require(succeeded: object) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
