"""`make test-slow` adds cases that take minutes, and that reach little which the others do not."""

import os

WITH_SLOW_CASES = bool(os.environ.get("GRAPHC_TEST_SLOW"))
