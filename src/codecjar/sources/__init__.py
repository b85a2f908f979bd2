"""Whatever the tools are given, as a zarr store."""
