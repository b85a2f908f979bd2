"""Lets zarr's own pipeline find and run codecjar's codecs."""
