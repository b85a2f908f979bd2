"""Lets zarr's own pipeline find and run our codecs."""
