"""Compares two arrays or datasets, in their values and their metadata."""
