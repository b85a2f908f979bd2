"""Pickles from codecjar 0.1.0 and 0.2.0 name `FrozenDict` in this module."""

from codecjar.core.params import FrozenDict

__all__ = ["FrozenDict"]
