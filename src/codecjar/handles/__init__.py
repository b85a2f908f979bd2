"""Arrays and groups: creating, opening, pickling, and arriving in another process."""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["arrival", "many", "opening"])
