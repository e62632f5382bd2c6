"""The parts of gpu_models.py: the rows, their models, and each side's way of running them."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
