"""Stored metadata, parsed by us, so that zarr is handed finished codec objects and looks none of ours up."""
