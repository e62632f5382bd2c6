"""Tools for checking results."""

from graphc.report.error import nmse, tolerance
from graphc.testing.gradients import check_grad

__all__ = ["check_grad", "nmse", "tolerance"]
