"""`enable`, which makes our pipeline zarr's default."""

from typing import Self

import zarr
from zarr.registry import register_pipeline

from codecjar.engine.zarr_pipeline import ZarrPipeline
from codecjar.zarr_bridge import registration

_SETTING, _OURS = "codec_pipeline.path", "codecjar.ZarrPipeline"

_active: list["Enabled"] = []
"""The calls of `enable` that have not been undone, in any thread, oldest first."""


class Enabled:
    """What `enable` returns: a context manager, or call `disable`."""

    def __init__(self) -> None:
        with registration.lock:
            self._names = registration.TemporaryRegistration(registration.all_stored_names())
            register_pipeline(ZarrPipeline)
            self._previous: str = zarr.config.get(_SETTING)
            zarr.config.set({_SETTING: _OURS})
            _active.append(self)

    def disable(self) -> None:
        """Undo this call of `enable`. Other calls stay in force, and open arrays keep our pipeline."""
        with registration.lock:
            if self not in _active:
                return
            later = _active[_active.index(self) + 1 :]
            _active.remove(self)
            if not later:
                zarr.config.set({_SETTING: self._previous})
            elif later[0]._previous == _OURS:
                # The next call found the setting as this one had left it, so it must restore what was before.
                later[0]._previous = self._previous
            self._names.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.disable()


def enable() -> Enabled:
    """Put every array that this process opens from now on on our engine, whoever opens it.

    Use it in a `with` block, or call `disable()` on the result. Blocks may overlap, in any threads, and end
    in any order: zarr's own pipeline returns when the last has ended. An array keeps the engine after that,
    and takes it along when it is pickled.
    """
    return Enabled()
