"""A pytest plugin for zarr's own tests: every array that they create or open becomes a codecjar handle."""

import functools

import zarr
import zarr.api.synchronous

import codecjar as cj

_FUNCTIONS = [
    "create_array",
    "from_array",
    "open_array",
    "open",
    "create",
    "array",
    "empty",
    "zeros",
    "ones",
    "full",
]
_handles_made = 0


def _returning_handles(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        global _handles_made
        result = function(*arguments, **options)
        if not isinstance(result, zarr.Array):
            return result
        _handles_made += 1
        return cj.open_array(result)

    return wrapper


def pytest_configure():
    for name in _FUNCTIONS:
        wrapper = _returning_handles(getattr(zarr, name))
        for module in zarr, zarr.api.synchronous:
            setattr(module, name, wrapper)


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):  # with xdist, only the workers run tests
        assert _handles_made, "zarr's tests no longer make their arrays with the functions that are wrapped"
