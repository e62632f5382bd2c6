"""All that graphc asks of the operating system beyond portable Python. These are Linux's answers."""
