"""Creating, opening and pickling arrays and groups.

A *handle* is a `zarr.Array`, `zarr.AsyncArray` or `zarr.Group` that reads and writes through codecjar's
engine, whatever zarr's global configuration says, and that pickles safely.

- `open_and_create` and `read_many` have the public functions. `creation` validates and fills new arrays.
- `array`, `async_array`, `group` and `async_group` have the handles. `indexing` parses their selections.
- `pickling` and `store_recipes` turn a handle into plain values and back. `reopening` makes its store safe
  to use in another process.
"""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["arrival", "many", "opening"])
