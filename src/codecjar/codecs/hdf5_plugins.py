"""hdf5plugin, which gives h5py the compressors that HDF5 itself lacks."""

from typing import Any

from codecjar._libraries import library


def hdf5plugin_with(filter_name: str) -> Any:
    """Return the module, once h5py would use its filter of this name."""
    plugin = library("hdf5plugin>=5", "hdf5")
    # After `import netCDF4`, h5py finds that library's plugins first, and cannot use them all.
    if plugin.get_config().registered_filters.get(filter_name) == "unknown":
        plugin.register(filter_name, force=True)
    return plugin
