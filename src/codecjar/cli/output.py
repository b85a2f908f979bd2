"""The tools' results as lines of text, or as JSON."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from codecjar.core.traits import ZARR_PYTHON
from codecjar.pipeline.pipeline import Pipeline
from codecjar.tools import formatting
from codecjar.tools.compare.api import Comparison
from codecjar.tools.formatting import escape_unprintable, format_size, portability_rank
from codecjar.tools.info import ArrayInfo
from codecjar.tools.results import Report, Stage
from codecjar.tools.suggest.search import Suggestion

_MOST_SHOWN = 5


def as_json(value: Any) -> str:
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Pipeline):
        return formatting.format_pipeline(value)
    if dataclasses.is_dataclass(value):
        derived = [name for name in ("ok", "ratio") if isinstance(getattr(type(value), name, None), property)]
        names = [*derived, *(field.name for field in dataclasses.fields(value))]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such number
        return json.dumps(value)
    return str(value) if isinstance(value, np.dtype) else value


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int]) -> Iterator[str]:
    cells = [[escape_unprintable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = ((cell.rjust if at in right else cell.ljust)(widths[at]) for at, cell in enumerate(row))
        yield "  ".join(padded).rstrip()


def _name(path: str) -> str:
    return path or "the array"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + ", ..." * (len(names) > _MOST_SHOWN)


def _shape(lengths: Sequence[int] | None) -> str:
    return "-" if lengths is None else "x".join(map(str, lengths)) or "scalar"


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _figures(entry: Suggestion) -> list[str]:
    speeds = f"{entry.encode_speed:.0f}", f"{entry.decode_speed:.0f}"
    return [
        f"{entry.ratio:.2f}",
        *speeds,
        f"{entry.error:.3g}",
        entry.readers,
        formatting.format_pipeline(entry.pipeline),
    ]


_SUGGESTED = "ratio", "encode MB/s", "decode MB/s", "error", "readers", "codecs"


def format_suggestions(found: Sequence[Suggestion]) -> Iterator[str]:
    yield from _table(_SUGGESTED, list(map(_figures, found)), range(4))
    yield from ("", "The smallest, for Python or for --codecs:")
    yield f"cj.Pipeline([{formatting.format_pipeline(found[0].pipeline, 'cj.')}])"


def format_choices(found: Mapping[str, Suggestion]) -> Iterator[str]:
    rows = [[_name(path), *_figures(entry)] for path, entry in found.items()]
    return _table(("array", *_SUGGESTED), rows, range(1, 5))


def compute_totals(found: Mapping[str, ArrayInfo]) -> dict[str, Any]:
    """Sum what is known. The ratio is over the arrays of which both sizes are."""
    names = "nbytes", "stored_bytes", "stored_chunks", "expected_chunks"
    sums = {name: sum(getattr(each, name) or 0 for each in found.values()) for name in names}
    both = [(each.nbytes, each.stored_bytes) for each in found.values()]
    known = [(nbytes, stored) for nbytes, stored in both if nbytes is not None and stored is not None]
    stored = sum(pair[1] for pair in known)
    return {
        "arrays": len(found),
        **sums,
        "ratio": sum(pair[0] for pair in known) / stored if stored else None,
    }


def format_info(found: Mapping[str, ArrayInfo]) -> Iterator[str]:
    def sizes(stored_bytes: Any, ratio: Any, stored: Any, expected: Any) -> list[str]:
        return [
            format_size(stored_bytes),
            _number(ratio, ".2f"),
            "-" if stored is None else f"{stored:,}/{expected:,}",
        ]

    rows = [
        [
            _name(path),
            _shape(each.shape),
            str(each.dtype or "-"),
            _shape(each.chunks),
            _shape(each.shards),
            *sizes(each.stored_bytes, each.ratio, each.stored_chunks, each.expected_chunks),
            {True: "yes", False: "no", None: "-"}[each.checksum],
            each.readers or "-",
            ", ".join(each.codecs) or "none",
        ]
        for path, each in found.items()
    ]
    total = compute_totals(found)
    figures = sizes(*(total[name] for name in ("stored_bytes", "ratio", "stored_chunks", "expected_chunks")))
    rows.append(["total", format_size(total["nbytes"]), "", "", "", *figures, "", "", ""])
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
        "codecs",
    )
    yield from _table(header, rows, range(5, 8))


def format_comparison(found: Comparison) -> Iterator[str]:
    rows = [
        [
            _name(path),
            *(f"{value:.4g}" for value in (each.max_error, each.rms_error, each.bound)),
            *(f"{each.changed:,}", f"{each.masks_changed:,}"),
            "-" if each.worst is None else str(list(each.worst)),
            "ok" if each.ok else "DIFFERS",
        ]
        for path, each in found.arrays.items()
    ]
    header = "array", "max error", "rms error", "allowed", "changed", "masks changed", "worst at", ""
    yield from _table(header, rows, range(1, 6))
    yield from (f"{_name(path)}: {text}" for path, each in found.arrays.items() for text in each.differences)
    yield from (f"{path or 'the group'}: {text}" for path, texts in found.groups.items() for text in texts)
    for side, paths in ("first", found.only_in_first), ("second", found.only_in_second):
        yield from (f"only in the {side}: {path or 'the root, as what it is there'}" for path in paths)
    yield from (f"not compared: {text}" for text in found.not_compared)
    if not found.ok:
        yield "they differ"
        return
    is_equal = not any(each.changed for each in found.arrays.values())
    verdict = "ok: they are equal" if is_equal else "ok: within the bounds"
    yield f"{verdict}, apart from what was not compared" if found.not_compared else verdict


def format_verification(report: Report) -> Iterator[str]:
    yield from (f"damaged: {key or 'the file'}: {problem}" for key, problem in report.damaged.items())
    yield from (f"missing in {_name(path)}: {_some(keys)}" for path, keys in report.missing_keys.items())
    yield from (f"stray in {path or 'the root'}: {_some(keys)}" for path, keys in report.stray_keys.items())
    yield from _summary(report, f"{len(report.damaged):,} damaged")


def format_dry_run(report: Report) -> Iterator[str]:
    def row(name: str, action: str, found: Sequence[Stage]) -> list[str]:
        tasks, requests = sum(stage.tasks for stage in found), sum(stage.requests for stage in found)
        memory, nbytes = (
            max((stage.memory for stage in found), default=0),
            sum(stage.nbytes for stage in found),
        )
        return [name, action, f"{tasks:,}", format_size(memory), format_size(nbytes), f"{requests:,}"]

    rows = [
        row(_name(path), f"{number}: {stage.action}", [stage])
        for path, each in report.changes.items()
        for number, stage in enumerate(each.stages, 1)
    ]
    rows.append(row("total", "", [stage for each in report.changes.values() for stage in each.stages]))
    yield from _table(
        ("array", "stage", "tasks", "memory a task", "bytes moved", "requests"), rows, range(2, 6)
    )
    yield from (
        f"{_name(path)}: {', '.join(each.codecs) or 'no codecs'}" for path, each in report.changes.items()
    )
    yield from _files(report)
    yield "nothing was written"


def _files(report: Report) -> Iterator[str]:
    if report.copied_files:
        yield f"other files, as they are: {_some(report.copied_files)}"
    yield from (f"left out: {key}: {why}" for key, why in report.skipped_files.items())


def format_conversion(report: Report) -> Iterator[str]:
    rows = [
        [
            _name(path),
            format_size(each.bytes_before),
            format_size(each.bytes_after),
            f"{each.max_error:.4g}",
            ", ".join(each.codecs) or "none",
        ]
        for path, each in report.changes.items()
    ]
    befores = [each.bytes_before for each in report.changes.values()]
    before = None if None in befores else sum(filter(None, befores))
    if len(rows) > 1:
        after = sum(each.bytes_after for each in report.changes.values())
        rows.append(["total", format_size(before), format_size(after), "", ""])
    yield from _table(("array", "before", "after", "largest change", "codecs"), rows, (1, 2, 3))
    yield from _files(report)
    if special := [
        path
        for path, each in report.changes.items()
        if portability_rank(each.readers) < portability_rank(ZARR_PYTHON)
    ]:
        names = _some(list(map(_name, special)))
        yield f"stock zarr alone cannot read {names}: see codecjar info, and --readers"
    yield from _summary(
        report, f"{report.copied:,} copied without decoding, {report.resumed:,} already there"
    )


def _summary(report: Report, middle: str) -> Iterator[str]:
    if report.unprotected:
        which = _some(list(map(_name, report.unprotected)))
        which = f"{len(report.unprotected):,} arrays ({which})" if len(report.unprotected) > 1 else which
        yield f"no checksum protects {which}, so damage can pass unseen"
    meaning = (
        "which is a fault here" if report.complete and report.missing else "which read as the fill value"
    )
    counts = f"{_count(report.arrays, 'array')}, {report.chunks:,} stored chunks or shards"
    yield f"{counts}: {middle}; {report.missing:,} missing, {meaning}"
