"""The answers of Linux and macOS. Where they differ, macOS gets only what its manual pages promise."""
