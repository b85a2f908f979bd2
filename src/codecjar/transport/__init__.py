"""Sends in-memory NumPy arrays to other processes. There are four independent ways:

- `executor`: a process pool whose large arguments and results go through shared memory, by way of
  `shared_memory_pickle`.
- `sharing`: `share` puts one array in shared memory, for many tasks to read.
- `packed`: `pack` and `dumps` compress arrays, in `blocks`.
- `serde`: `ArraySerde` copies small arrays into and out of buffers, perhaps with memory from a `pool`.

The first two get their shared memory from `segments`, and fill and map it with `memory_mapping`.
"""
