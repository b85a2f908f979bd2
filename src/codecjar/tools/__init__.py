"""The tools that work on whole datasets: `info`, `verify`, `suggest`, `compare` and `convert`."""
