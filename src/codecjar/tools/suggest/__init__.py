"""Finds the codecs that suit an array, by trying them on samples of it.

`api` opens the source and works out what the codecs must achieve. `sampling` takes samples of the array and,
if an error is allowed, scans all of its values. `search` generates lists of codecs, measures each on the
samples, and ranks the results.
"""

from functools import partial

from codecjar._old_modules import moved_function

# Pickles from codecjar 0.2.0 and earlier refer to the function as `codecjar.tools.suggest.suggest`.
__getattr__ = partial(moved_function, __name__)
