"""Finds the codecs that suit an array, by trying them on samples of it."""

from functools import partial

from codecjar._old_modules import moved_function

__getattr__ = partial(moved_function, __name__)
