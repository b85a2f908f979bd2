"""Pickles from codecjar 0.1.0 name `_InheritedMemory` in this module."""

from codecjar.handles.reopening import _InheritedMemory

__all__ = ["_InheritedMemory"]
