"""Bytes by key and range, in batches: a folder, memory, or any other store."""
