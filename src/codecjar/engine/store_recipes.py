"""Pickles from codecjar 0.1.0 name `_Snapshot` in this module."""

from codecjar.handles.store_recipes import _Snapshot

__all__ = ["_Snapshot"]
