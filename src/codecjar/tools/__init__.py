"""The tools that work on whole datasets: `info`, `verify`, `suggest`, `compare` and `convert`."""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["choosing"])
