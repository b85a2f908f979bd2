"""The compressors, and `Shuffle`, which rearranges bytes so that they compress better."""
