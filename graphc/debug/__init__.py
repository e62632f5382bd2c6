"""Looking into a run: printing values, and finding where a NaN comes from."""

from graphc.debug.nans import check_nans
from graphc.debug.printing import print

__all__ = ["check_nans", "print"]
