"""A stored dataset as all the tools see it: its hierarchy, its arrays and its conventions."""
