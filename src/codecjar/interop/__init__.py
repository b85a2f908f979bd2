"""xarray, HDF5, TIFF, and stores that cannot be pickled."""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["encodings", "hdf5", "tiff", "zarr_arguments"])
