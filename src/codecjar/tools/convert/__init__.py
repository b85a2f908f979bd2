"""Copies an array or a dataset into zarr, perhaps with other codecs, chunks or format."""
