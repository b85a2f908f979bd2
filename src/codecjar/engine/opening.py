"""Pickles from codecjar 0.1.0 name these functions in this module."""

from codecjar.handles.open_and_create import create_array, open_array, open_group

__all__ = ["create_array", "open_array", "open_group"]
