"""All that graphc asks of the operating system beyond portable Python: of Linux, macOS and Windows."""
