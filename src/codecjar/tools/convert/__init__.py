"""Copies an array or a dataset into zarr, optionally with other codecs, other chunks or another format.

One call of `convert` (in `api`) goes through these steps. Nothing is written before step 5.

1. It opens the source. A NetCDF file, an xarray object and the other kinds of source are all presented as a
   zarr store, so the later steps only deal with zarr arrays.
2. `chunking` works out the chunks and shards of each array. If the caller gave an error bound or a
   preference, `tools.suggest` chooses the codecs. `target_metadata` then builds all of the target's metadata
   in a store in memory.
3. `target.TargetClaim` looks at what the target already holds, and decides on the write mode.
4. `plan.ConversionStrategy` chooses, for each array, the cheapest method that fits in `max_memory`: copying
   the stored objects unchanged, regrouping encoded chunks into other shards, or decoding and encoding the
   values. For the last method, `rechunk` works out the stages and the shapes of their blocks.
5. The claim puts a marker in the target, by which a later call recognises the unfinished conversion. A dry
   run does not do this, and writes nothing in the steps below either.
6. `plan.run_stages` converts one array after another, by running the jobs of `tasks` on threads or on the
   caller's executor. Each stage but the last writes its blocks to the intermediate store (`temp_store`).
   The last stage hands encoded chunks to `writer`, which assembles shards, stores them and reads them back.
7. `target.copy_extra_files` copies the source's files that are not part of zarr, such as a README.
8. The claim writes the metadata, with the root's last, and removes the marker. The target can now be opened.

Terms:

- A *chunk* is the unit that the codecs encode. In a sharded array, this is the inner chunk.
- A *stored object* is what one key of the store holds: a shard if the array is sharded, and otherwise a
  chunk. `object_shape` is the shape of the part of the array that one stored object covers.
- A *block* is a box of decoded values that is held in memory at once.
- A *position* is the index of a chunk, a stored object or a block in the regular grid of its kind. An array
  of positions has the shape `(count, ndim)`.
- A *region* is a box of elements, given as one `range` for each axis.
- A *stage* is one pass over an array. One stage is enough unless the old and the new chunks differ so much
  that no block of whole chunks of both fits in memory.
- A *task* is the part of a stage that covers one region. No two tasks write the same stored object, so they
  need no locks. A *job* is the picklable function that performs the tasks of a stage, a *batch* of them in
  each call. The public `Stage.tasks` counts these batches.
- The *planned* array is an array of the target as the metadata in memory describes it.
- The *write mode* is `"new"` for an empty target, `"resume"` for a target that holds an unfinished run of
  the same conversion, and `"compare"` for a target that already has the planned metadata. In the last mode
  nothing is written, and the call succeeds only if every stored object is already as it should be.
- A *sparse* array is large and has less than half of its elements stored. The conversion visits only the
  parts that are stored.
"""

from functools import partial

from codecjar._old_modules import moved_function

# Pickles from codecjar 0.2.0 and earlier refer to the function as `codecjar.tools.convert.convert`.
__getattr__ = partial(moved_function, __name__)
