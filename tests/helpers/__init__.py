"""Shared test code: sample data, other zarr implementations, servers, and scripts for subprocesses."""
