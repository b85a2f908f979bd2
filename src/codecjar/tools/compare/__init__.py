"""Compares two arrays or datasets, in their values and their metadata."""

from functools import partial

from codecjar._old_modules import moved_function

__getattr__ = partial(moved_function, __name__)
