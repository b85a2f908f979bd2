"""`enable`, which makes `ZarrPipeline` the default codec pipeline of zarr."""

from typing import Self

import zarr
from zarr.registry import register_pipeline

from codecjar import _zarr_compat as compat
from codecjar.engine.zarr_pipeline import ZarrPipeline
from codecjar.zarr_bridge import registration

_PIPELINE_SETTING = "codec_pipeline.path"
_CODECJAR_PIPELINE = "codecjar.ZarrPipeline"

_active: list["Enabled"] = []
"""The calls of `enable` that have not been undone, from all threads, oldest first."""


class Enabled:
    """What `enable` returns. To undo the call, use this as a context manager, or call `disable`."""

    def __init__(self) -> None:
        with registration.lock:
            self._registration = registration.TemporaryRegistration(registration.all_stored_names())
            register_pipeline(ZarrPipeline)
            if not _active:
                compat.register_ml_types()
            self._previous_pipeline: str = zarr.config.get(_PIPELINE_SETTING)
            zarr.config.set({_PIPELINE_SETTING: _CODECJAR_PIPELINE})
            _active.append(self)

    def disable(self) -> None:
        """Undo this call of `enable`. Calling `disable` again does nothing.

        Other calls of `enable` stay in force, and arrays that are already open keep codecjar's pipeline.
        """
        with registration.lock:
            if self not in _active:
                return
            later_calls = _active[_active.index(self) + 1 :]
            _active.remove(self)
            if not later_calls:
                zarr.config.set({_PIPELINE_SETTING: self._previous_pipeline})
            elif later_calls[0]._previous_pipeline == _CODECJAR_PIPELINE:
                # The next call saved the setting that this call made. It must restore the one before instead.
                later_calls[0]._previous_pipeline = self._previous_pipeline
            self._registration.end()
            if not _active:
                compat.unregister_ml_types()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.disable()


def enable() -> Enabled:
    """Use codecjar's engine for every zarr array that this process opens from now on.

    That includes arrays that other libraries open, such as xarray or dask. This changes zarr's global
    configuration and registers codecjar's codecs and the data types of ml_dtypes with zarr, for all threads.

    Calls may overlap, in any threads, and may be undone in any order. zarr's previous pipeline returns when
    the last of them has been undone. An array that was opened meanwhile keeps codecjar's engine, even when
    it is pickled and loaded elsewhere.

    Returns:
        An object that undoes the call, at the end of a `with` block or when its `disable()` is called.

    Examples:
        >>> import zarr
        >>> import codecjar as cj
        >>> with cj.enable():
        ...     array = zarr.create_array({}, shape=(4,), dtype="int32")
        >>> isinstance(array.async_array.codec_pipeline, cj.ZarrPipeline)
        True
    """
    return Enabled()
