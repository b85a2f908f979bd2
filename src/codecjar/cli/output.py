"""Formatting the tools' results as lines of text, or as JSON."""

import dataclasses
import json
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from codecjar.core.traits import ZARR_PYTHON
from codecjar.pipeline.pipeline import Pipeline
from codecjar.tools import formatting
from codecjar.tools.compare.results import Comparison
from codecjar.tools.formatting import escape_unprintable, format_size, portability_rank, shorten_codecs
from codecjar.tools.info import ArrayInfo
from codecjar.tools.results import Report, Stage
from codecjar.tools.suggest.search import Suggestion

_MAX_NAMES_SHOWN = 5
_PROPERTIES_IN_JSON = "ok", "ratio", "coverage"
"""The properties of results that the JSON output includes, in addition to their fields."""
_SUGGESTION_HEADER = "ratio", "encode MB/s", "decode MB/s", "error", "readers", "codecs"


class Totals(TypedDict):
    """The number of arrays that `info` found, and the totals of their `ArrayInfo` fields of these names."""

    arrays: int
    nbytes: int
    stored_bytes: int
    stored_chunks: int
    expected_chunks: int
    ratio: float | None


def as_json(result: object) -> str:
    """Return a tool's result as strict JSON."""
    return json.dumps(_to_json_value(result), indent=2, allow_nan=False)


def _to_json_value(value: object) -> object:
    """Convert a result recursively to the types that `json.dumps` takes."""
    if isinstance(value, Pipeline):
        return formatting.format_pipeline(value)
    if dataclasses.is_dataclass(value):
        names = [
            name for name in _PROPERTIES_IN_JSON if isinstance(getattr(type(value), name, None), property)
        ]
        names += [field.name for field in dataclasses.fields(value)]
        return {name: _to_json_value(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON lacks these numbers, so use strings such as "NaN" and "Infinity"
    return str(value) if isinstance(value, np.dtype) else value


def _format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, right_aligned: Container[int]
) -> Iterator[str]:
    """Yield the lines of a table. `right_aligned` has the indices of the columns that hold numbers."""
    table = [[escape_unprintable(text) for text in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        padded = [
            text.rjust(widths[column]) if column in right_aligned else text.ljust(widths[column])
            for column, text in enumerate(row)
        ]
        yield "  ".join(padded).rstrip()


def _array_name(path: str) -> str:
    """Return what to call an array. A source that is a single array has the empty path."""
    return path or "the array"


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_names(names: Sequence[str]) -> str:
    """Join the first few names, with an ellipsis if there are more."""
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    return f"{shown}, ..." if len(names) > _MAX_NAMES_SHOWN else shown


def _format_shape(shape: Sequence[int] | None) -> str:
    if shape is None:
        return "-"
    return "x".join(map(str, shape)) or "scalar"


def _suggestion_columns(suggestion: Suggestion) -> list[str]:
    return [
        f"{suggestion.ratio:.2f}",
        f"{suggestion.encode_speed:.0f}",
        f"{suggestion.decode_speed:.0f}",
        f"{suggestion.error:.3g}",
        suggestion.readers,
        formatting.format_pipeline_label(suggestion.pipeline),
    ]


def format_suggestions(suggestions: Sequence[Suggestion]) -> Iterator[str]:
    """Yield the output of `suggest`: a table, and then the first suggestion as Python code."""
    rows = [_suggestion_columns(suggestion) for suggestion in suggestions]
    yield from _format_table(_SUGGESTION_HEADER, rows, right_aligned=range(4))
    yield ""
    yield "The smallest, for Python or for --codecs:"
    yield f"cj.Pipeline([{formatting.format_pipeline(suggestions[0].pipeline, 'cj.')}])"


def format_choices(choices: Mapping[str, Suggestion]) -> Iterator[str]:
    """Yield the output of `suggest-all`: a table of the codecs chosen for each array."""
    rows = [[_array_name(path), *_suggestion_columns(suggestion)] for path, suggestion in choices.items()]
    yield from _format_table(("array", *_SUGGESTION_HEADER), rows, right_aligned=range(1, 5))
    yield from _format_needed_readers({path: choice.readers for path, choice in choices.items()})


def compute_totals(arrays: Mapping[str, ArrayInfo]) -> Totals:
    """Add up the figures that are known. The ratio counts only arrays for which both sizes are known."""
    infos = arrays.values()
    ratio_nbytes = ratio_stored_bytes = 0
    for array in infos:
        if array.nbytes is not None and array.stored_bytes is not None:
            ratio_nbytes += array.nbytes
            ratio_stored_bytes += array.stored_bytes
    return Totals(
        arrays=len(arrays),
        nbytes=sum(array.nbytes or 0 for array in infos),
        stored_bytes=sum(array.stored_bytes or 0 for array in infos),
        stored_chunks=sum(array.stored_chunks or 0 for array in infos),
        expected_chunks=sum(array.expected_chunks or 0 for array in infos),
        ratio=ratio_nbytes / ratio_stored_bytes if ratio_stored_bytes else None,
    )


def _storage_columns(
    stored_bytes: int | None, ratio: float | None, stored_chunks: int | None, expected_chunks: int | None
) -> list[str]:
    return [
        format_size(stored_bytes),
        "-" if ratio is None else f"{ratio:.2f}",
        "-" if stored_chunks is None else f"{stored_chunks:,}/{expected_chunks:,}",
    ]


def format_info(arrays: Mapping[str, ArrayInfo]) -> Iterator[str]:
    """Yield the output of `info`: a table with a row for each array, and a row of totals."""
    header = (
        "array",
        "shape",
        "dtype",
        "chunks",
        "shards",
        "stored",
        "ratio",
        "keys",
        "checksum",
        "readers",
        "max error",
        "codecs",
    )
    rows = [
        [
            _array_name(path),
            _format_shape(array.shape),
            str(array.dtype or "-"),
            _format_shape(array.chunks),
            _format_shape(array.shards),
            *_storage_columns(array.stored_bytes, array.ratio, array.stored_chunks, array.expected_chunks),
            {True: "yes", False: "no", None: "-"}[array.checksum],
            array.readers or "-",
            "-" if array.max_error is None else f"{array.max_error:.4g}",
            shorten_codecs(array.codecs) or "none",
        ]
        for path, array in arrays.items()
    ]
    totals = compute_totals(arrays)
    total_storage = _storage_columns(
        totals["stored_bytes"], totals["ratio"], totals["stored_chunks"], totals["expected_chunks"]
    )
    rows.append(["total", format_size(totals["nbytes"]), "", "", "", *total_storage, "", "", "", ""])
    yield from _format_table(header, rows, right_aligned=range(5, 8))


def format_comparison(comparison: Comparison) -> Iterator[str]:
    """Yield the output of `compare`: a table of errors, all other differences, and the verdict."""
    header = "array", "max error", "rms error", "allowed", "changed", "masks changed", "worst at", ""
    rows = [
        [
            _array_name(path),
            f"{array.max_error:.4g}",
            f"{array.rms_error:.4g}",
            f"{array.bound:.4g}",
            f"{array.changed:,}",
            f"{array.masks_changed:,}",
            "-" if array.worst is None else str(list(array.worst)),
            "ok" if array.ok else "DIFFERS",
        ]
        for path, array in comparison.arrays.items()
    ]
    yield from _format_table(header, rows, right_aligned=range(1, 6))

    for path, array in comparison.arrays.items():
        for difference in array.differences:
            yield f"{_array_name(path)}: {difference}"
    for path, differences in comparison.groups.items():
        for difference in differences:
            yield f"{path or 'the group'}: {difference}"
    for side, paths in ("first", comparison.only_in_first), ("second", comparison.only_in_second):
        for path in paths:
            yield f"only in the {side}: {path or 'the root, as what it is there'}"
    for note in comparison.not_compared:
        yield f"not compared: {note}"
    for name, count in comparison.absent_steps.items():
        yield f"the store lacks {_format_count(count, 'step')} of {name}"
    if comparison.coverage is not None:
        # Rounding down keeps a store with one step unchecked from showing as fully covered.
        percentage = math.floor(1000 * comparison.coverage) / 10
        steps = f"{comparison.covered_steps:,} of the store's {comparison.store_steps:,} steps"
        yield f"the sources cover {steps} ({percentage:g}%)"

    for path, array in comparison.arrays.items():
        if array.recorded_error is not None and array.max_error > array.bound:
            advice = "which it exceeds"
            if array.max_error <= array.recorded_error:
                advice = "which --max-error recorded would allow"
            yield f"{_array_name(path)} records an error of up to {array.recorded_error:.4g}, {advice}"
    if not comparison.ok:
        yield "they differ"
        return
    is_equal = not any(array.changed for array in comparison.arrays.values())
    verdict = "ok: they are equal" if is_equal else "ok: within the bounds"
    yield f"{verdict}, apart from what was not compared" if comparison.not_compared else verdict


def format_verification(report: Report) -> Iterator[str]:
    """Yield the output of `verify`: the damaged, missing and stray keys, and a summary."""
    for key, problem in report.damaged.items():
        yield f"damaged: {key or 'the file'}: {problem}"
    for path, keys in report.missing_keys.items():
        yield f"missing in {_array_name(path)}: {_format_names(keys)}"
    for path, keys in report.stray_keys.items():
        yield f"stray in {path or 'the root'}: {_format_names(keys)}"
    yield from _format_summary(report, outcome=f"{len(report.damaged):,} damaged")


def _stage_columns(stages: Sequence[Stage]) -> list[str]:
    """Return the figures for stages that run one after another: their totals, but their peak memory."""
    return [
        f"{sum(stage.tasks for stage in stages):,}",
        format_size(max((stage.memory for stage in stages), default=0)),
        format_size(sum(stage.nbytes for stage in stages)),
        f"{sum(stage.requests for stage in stages):,}",
    ]


def format_dry_run(report: Report) -> Iterator[str]:
    """Yield the output of `convert --dry-run`: a table of the planned stages, and each array's codecs."""
    header = "array", "stage", "tasks", "memory a task", "bytes moved", "requests"
    rows = [
        [_array_name(path), f"{number}: {stage.action}", *_stage_columns([stage])]
        for path, change in report.changes.items()
        for number, stage in enumerate(change.stages, 1)
    ]
    all_stages = [stage for change in report.changes.values() for stage in change.stages]
    rows.append(["total", "", *_stage_columns(all_stages)])
    yield from _format_table(header, rows, right_aligned=range(2, 6))
    for path, change in report.changes.items():
        yield f"{_array_name(path)}: {shorten_codecs(change.codecs) or 'no codecs'}"
    yield from _format_other_files(report)
    if report.appended_steps is not None:
        yield f"{_format_count(report.appended_steps, 'step')} would be appended"
    yield "nothing was written"


def _format_other_files(report: Report) -> Iterator[str]:
    """Yield what `convert` does with the files in its source that are not part of zarr's format."""
    if report.copied_files:
        yield f"other files, as they are: {_format_names(report.copied_files)}"
    for key, reason in report.skipped_files.items():
        yield f"left out: {key}: {reason}"


def format_conversion(report: Report) -> Iterator[str]:
    """Yield the output of `convert`: a table of sizes, errors and codecs, any caveats, and a summary."""
    if report.appended_steps == 0:
        yield "nothing was appended: the target already has these steps"
        return
    header = "array", "before", "after", "largest change", "codecs"
    rows = [
        [
            _array_name(path),
            format_size(change.bytes_before),
            format_size(change.bytes_after),
            f"{change.max_error:.4g}",
            shorten_codecs(change.codecs) or "none",
        ]
        for path, change in report.changes.items()
    ]
    if len(rows) > 1:
        sizes_before = [change.bytes_before for change in report.changes.values()]
        total_before = None if None in sizes_before else sum(size or 0 for size in sizes_before)
        total_after = sum(change.bytes_after for change in report.changes.values())
        rows.append(["total", format_size(total_before), format_size(total_after), "", ""])
    yield from _format_table(header, rows, right_aligned=range(1, 4))
    yield from _format_other_files(report)

    yield from _format_needed_readers({path: change.readers for path, change in report.changes.items()})
    outcome = f"{report.copied:,} copied without decoding, {report.resumed:,} already there"
    if report.appended_steps is not None:
        outcome = f"{_format_count(report.appended_steps, 'step')} appended"
    yield from _format_summary(report, outcome)


def _format_needed_readers(readers_by_path: Mapping[str, str]) -> Iterator[str]:
    """Yield what a reader needs, for the arrays that zarr-python cannot read by itself."""
    names: dict[str, list[str]] = {}
    for path, readers in readers_by_path.items():
        if portability_rank(readers) < portability_rank(ZARR_PYTHON):
            names.setdefault(readers, []).append(_array_name(path))
    for readers, arrays in names.items():
        yield f"zarr alone cannot read {_format_names(arrays)}: a reader needs {readers}"


def format_plugins_hint() -> str:
    """Return the line that follows a choice of codecs that was made with the default `--readers`."""
    *others, last = formatting.plugin_libraries()
    return (
        "any zarr library reads the chosen codecs. --readers plugins usually stores less, but a reader may "
        f"then need zarr-python with {', '.join(others)} or {last}"
    )


def _format_summary(report: Report, outcome: str) -> Iterator[str]:
    """Yield the last lines of `verify` or `convert`. `outcome` says what came of the stored chunks."""
    if report.unprotected:
        names = _format_names([_array_name(path) for path in report.unprotected])
        if len(report.unprotected) > 1:
            names = f"{len(report.unprotected):,} arrays ({names})"
        yield f"no checksum protects {names}, so damage can pass unseen"
    is_fault = report.complete and report.missing
    consequence = "which is a fault here" if is_fault else "which read as the fill value"
    counts = f"{_format_count(report.arrays, 'array')}, {report.chunks:,} stored chunks or shards"
    yield f"{counts}: {outcome}; {report.missing:,} missing, {consequence}"
