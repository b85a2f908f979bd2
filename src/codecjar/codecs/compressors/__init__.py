"""Codecs that turn bytes into fewer bytes, and the shuffle that prepares for them."""
