"""Codecs that add a checksum to each chunk, so that decoding detects damage."""
