"""Chunks and shards to and from stores, and the array handle."""
