"""The view of a stored dataset that all the tools share.

- `hierarchy` finds the arrays and groups in a store, and `subset` selects some of them.
- `array` opens one array, and `listing` finds which of its chunks exist.
- `cf` and `ome` interpret the CF and OME-Zarr conventions.
- `datetimes` converts and compares NumPy's dates and durations of different units.
- `consistency` checks that the nodes of a store agree with each other.
- `per_array` resolves the options that users give separately for each array.
"""
