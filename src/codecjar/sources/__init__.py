"""Present every input of the tools (a NetCDF, HDF5, TIFF or NumPy file, or an object in memory) as zarr.

The tools (`info`, `verify`, `suggest`, `convert` and `compare`) then need to understand only zarr stores.
A *source* is whatever the user passed to a tool. It is opened in three steps:

1. `open_source` recognises the kind of source and picks its reader.
2. The reader (`netcdf`, `hdf5`, `tiff`, `numpy_files`, `xarray_objects` or `plain_arrays`) describes the
   source as a `SourceContents`, which is defined in `variables`.
3. `virtual_store` serves that description as a read-only zarr store, and reads each chunk on demand.
"""
