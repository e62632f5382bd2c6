"""The lowerings of ATen's ops, by family. Importing this fills the table in `registry.py`."""

from graphc.pytorch.ops import (  # noqa: F401
    attention,
    control,
    creation,
    elementwise,
    indexing,
    layers,
    products,
    random,
    recurrent,
    reductions,
    views,
    windows,
)
