import pytest


@pytest.fixture(autouse=True)
def reference_by_default(monkeypatch):
    """The front end is the same for every device, so tests that name none compile nothing."""
    monkeypatch.setenv("GRAPHC_DEVICE", "reference")
