"""The CPU back end: loop nests tuned for the host, printed as LLVM IR and run on a thread pool."""
