"""Between a call and a device: binding dims, preparing weights, running, and caching what was compiled."""
