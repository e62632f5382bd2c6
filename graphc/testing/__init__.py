"""Tools for checking results."""

from graphc.report.error import nmse, tolerance
from graphc.testing.cases import case
from graphc.testing.gradients import check_grad
from graphc.testing.harness import diff, diff_cases

__all__ = ["case", "check_grad", "diff", "diff_cases", "nmse", "tolerance"]
