"""Finds the codecs that suit an array, by trying them on samples of it."""
