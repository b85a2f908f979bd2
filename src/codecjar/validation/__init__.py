"""Checks a list of codecs against an array, and guards the values that lossy codecs must not change."""
