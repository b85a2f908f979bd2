"""Using codecjar with other libraries: plain zarr, xarray, h5py, tifffile, and stores that don't pickle."""

from codecjar._old_modules import keep_old_modules

keep_old_modules(__name__, ["encodings", "hdf5", "tiff", "zarr_arguments"])
