import sys
from pathlib import Path

# As when one is run as a script, an example finds those beside it.
sys.path.append(str(Path(__file__).parents[2] / "examples"))
