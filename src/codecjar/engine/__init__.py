"""The engine, which reads and writes the chunks of an array.

zarr runs Python code for every chunk that a selection touches. The engine instead describes all those chunks
in a few NumPy arrays of indices, and then fetches, decodes and copies many chunks with each call.

Terms:
    stored object: What the store holds under one key: a chunk, or a shard of chunks. "Chunk" always means
        the unit that is encoded, so in a sharded array it is the inner chunk. The index arithmetic treats an
        unsharded array as if each shard had one chunk.
    chunk coordinates: A chunk's position in the array's grid of chunks.
    chunk number: A chunk's position within its shard, counted in C order. It is 0 without sharding.
    extent: The shape of the part of a chunk or shard that lies inside the array. The rest of an edge chunk
        is padding.
    caller's array: The result of a read, or the values of a write. As in zarr, names that begin with `out`
        refer to it in both cases.
    task: The work on one chunk. A `ChunkTasks` object holds the tasks of a selection, sorted by stored
        object, and a task's id is its position in that order.
    part: A box or a point of a selection, within one chunk. A task has one or more (see `tasks.GridTasks`).
    plan: One `ChunkTasks` object. A large selection is split into several plans. (A `CodecPlan`, such as
        `chain.plan`, is something else: a validated list of codecs.)
    batch: The tasks of some consecutive stored objects, which one thread or coroutine takes on.
    stack: Decoded chunks in one array of shape `(count, *chunk_shape)`. A chunk's slot is its index on the
        first axis.
    region: Elements to copy between a stack and the caller's array. Most regions are boxes: a slice for
        each axis, within one chunk.
    direct store: A local directory or memory, which the engine accesses from threads, without an event loop.
        Every other store is remote, and is accessed through its own async methods.
    layout: A `layout.ChunkLayout`: whether the stored objects are chunks or shards, and their codecs.

One read, step by step. Take `array[3:9]`, where the array has shape `(16,)`, chunks of 4 and shards of 8:

1. `selection` checks the index and normalises it to `[range(3, 9)]`. `access.ArrayIO` allocates the result,
   of 6 elements. (A selection within a single chunk may take the shortcut in `one_chunk` from here.)
2. `planning.plan_tasks` intersects the selection with the chunk grid (`grid`). Slices go to `slice_tasks`,
   index arrays to `orthogonal_tasks` and points to `tasks`. Here the outcome is three tasks:

       task id   key   chunk number   start in chunk   length   start in result
       0         c/0   0              3                1        0
       1         c/0   1              0                4        1
       2         c/1   0              0                1        5

3. `planning.split_into_batches` cuts the tasks into batches, which run concurrently. It never splits a
   stored object, so tasks 0 and 1 stay together.
4. `reading.ChunkReader` fetches the encoded chunks of a batch, except those in the `cache`. For a shard, it
   reads the index (`shard_reading`) and merges neighbouring chunks into one request (`byte_ranges`).
5. `layout.ChunkLayout` decodes the chunks into a stack, and `regions.copy` copies the selected elements to
   the result: for task 0, `result[0:1] = stack[0, 3:4]`. Chunks that are not stored give the fill value.

A write is planned in the same way. `writing.ChunkWriter` then copies the values into a stack, on top of the
old values of any chunk that is only partly selected, and encodes and stores the stack. `resizing` changes
an array's shape.

There are two ways into the engine. codecjar's array handles call `access.ArrayIO`, as above. zarr's own
arrays call `zarr_pipeline.ZarrPipeline` with selections that zarr has already split by stored object, and
`from_zarr` turns those into tasks. Both keep what outlasts a call in an `array_state.ArrayState`.

zarr imports this package for its entry point whenever anyone opens an array, so this file imports nothing.
"""
