"""NumPy arrays between processes."""
