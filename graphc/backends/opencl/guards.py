"""OpenCL's guards for the checked mode: poisoned margins around each buffer."""

from __future__ import annotations

import numpy as np

from graphc.backends.checked import Stray
from graphc.backends.opencl.launcher import Launcher
from graphc.ir.dtypes import Array

_MARGIN = 1 << 16
# One for each trial: NaN or -1, and a large number. So a result read from a margin differs between them.
_POISONS = (0xFF, 0x5A)


class Guarded:
    def __init__(self, launcher: Launcher, name: str, contents: Array, trial: int) -> None:
        self._launcher, self._name, self._poison = launcher, name, _POISONS[trial]
        self._host = np.pad(contents, _MARGIN, constant_values=self._poison)
        # Filled and read by copies on the device: a driver may otherwise move only the inner part there.
        self._outside, self._whole = (launcher.allocate(self._host.size) for _ in range(2))
        launcher.write(self._outside, self._host)
        launcher.copy(self._whole, self._outside, self._host.size)
        self.data = launcher.part(self._whole, _MARGIN, max(contents.size, 1))

    def contents(self) -> Array:
        """The bytes as they are now. Raises `Stray` if a margin has been written."""
        self._launcher.copy(self._outside, self._whole, self._host.size)
        self._launcher.read(self._host, self._outside)
        self._launcher.finish()
        nbytes = self._host.size - 2 * _MARGIN
        for start in (nbytes, -_MARGIN):
            changed = np.flatnonzero(self._host[_MARGIN + start :][:_MARGIN] != self._poison)
            if changed.size:
                raise Stray(f"wrote byte {start + changed[0]:,} of {self._name}, which has {nbytes:,} bytes")
        return self._host[_MARGIN:-_MARGIN]
