"""The tools that work on whole datasets: `info`, `verify`, `suggest`, `compare` and `convert`.

In these modules, a *stored object* is what one key of an array holds: a shard if the array is sharded, and
otherwise a chunk. Its *position* is its index along each axis of the grid of stored objects.
"""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["choosing"])
