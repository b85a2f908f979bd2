"""Presents an *archive*, which is many sources that continue one another along a dimension, as one source.

`convert` and `compare` open an archive in these steps:

1. `sources` expands the user's list or pattern, and opens a few sources at a time. `downloads` keeps the
   copies of those at URLs.
2. `scan` checks each source against the first, and summarises it. It reads the coordinates, the times and the
   variables without the dimension, but no other data.
3. `order` sorts the sources by their coordinate.
4. `common_encoding` chooses, for each variable, one encoding that holds the values of all the sources.
5. `joined` serves the result as a zarr store. When a chunk is read, `encoding` converts each source's numbers
   to the common encoding.

`api.Archive` ties the steps together.

Terms:

- A *growing* variable has the archive's dimension, so each source holds a part of it. Every other variable is
  *fixed*, and must be equal in all sources.
- A *step* is one index along the dimension, and a *segment* is a run of consecutive steps of one source.
- An *encoding* is how a variable's stored numbers stand for its values: their dtype, packing, missing values
  and time units.
- Each group may have a dimension of the given name, with its own length and coordinate. A *dimension path*
  tells them apart. It is the path of the coordinate, whether or not there is one.
"""
