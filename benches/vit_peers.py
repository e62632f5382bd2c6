from suite.peers.with_torch import as_array  # noqa: F401
