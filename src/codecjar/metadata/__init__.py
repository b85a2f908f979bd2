"""Reads an array's metadata, and translates codecs and attributes between zarr's formats 2 and 3.

codecjar parses the codecs in stored metadata itself and hands zarr finished codec objects, so that zarr never
has to look up one of codecjar's codecs by name. A *document* is the JSON metadata of one array or group.
"""
