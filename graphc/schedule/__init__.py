"""From a graph of primitives to a launch table: fusion, layouts, kernel order and the memory plan."""
