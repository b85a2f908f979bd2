"""xarray, HDF5, TIFF, and stores that cannot be pickled."""
