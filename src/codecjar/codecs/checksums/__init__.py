"""Codecs that add a few bytes which reveal damage to a chunk."""
