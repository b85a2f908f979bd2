"""Compares two arrays or datasets, in their values and their metadata.

`api` opens the two *sides* and pairs up their arrays and groups by path. For each pair, `metadata` describes
the differences in shape, dtype, dimensions and attributes, and `statistics` measures the errors between the
values. The dates, durations and text of an xarray object are compared by `decoded_values` instead.
"""

from functools import partial

from codecjar._old_modules import moved_function

# Pickles from codecjar 0.2.0 and earlier refer to the function as `codecjar.tools.compare.compare`.
__getattr__ = partial(moved_function, __name__)
