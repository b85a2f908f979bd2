"""All of codecjar's I/O on zarr stores: whole objects and byte ranges, read and written in batches.

A *stored object* is the value under one key of a store: a chunk, a shard or a metadata document.

- `store_io` defines the interface, `StoreIO`, and `io_for_store` picks the implementation for a store:
  `local`, `memory`, `computed`, `remote` or `versioned`.
- `location` wraps that interface in blocking methods for the tools, and `listing` lists keys and sizes.
- `exit_stack`, `locking`, `local_files`, `staged_files`, `replaced_files` and `durability` are the
  file-system operations from which `local` is built.
- `interrupts` makes Ctrl-C stop the work on zarr's event loop, and `listing_cache` keeps fsspec from using
  stale directory listings.
"""
