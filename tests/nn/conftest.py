import pytest
import torch

import graphc as gc


@pytest.fixture
def twins():
    """One model from each library's nn, in evaluation mode, with the same values and none of them trivial."""

    def build_both(build):
        torch.manual_seed(0)
        ours, theirs = build(gc.nn).eval(), build(torch.nn).eval()
        for name, value in theirs.state_dict().items():
            if value.is_floating_point():
                value.uniform_(0.5 if name.endswith("running_var") else -1, 1)
        ours.load_state_dict(theirs.state_dict())
        assert list(ours.state_dict()) == list(theirs.state_dict())
        return ours, theirs

    return build_both
