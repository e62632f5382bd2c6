import pytest
import torch

import graphc as gc


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def compiled():
    """`torch.compile` with no way round graphc: one graph, and no op in PyTorch."""

    def compile(function, dynamic=None, **options):
        options = {"strict": True} | options
        return torch.compile(
            function, backend=gc.pytorch.backend, fullgraph=True, dynamic=dynamic, options=options
        )

    return compile
