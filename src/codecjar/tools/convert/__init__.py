"""Copies an array or a dataset into zarr, perhaps with other codecs, chunks or format."""

from functools import partial

from codecjar._old_modules import moved_function

__getattr__ = partial(moved_function, __name__)
