"""Builds the `Report` of a conversion."""

from collections.abc import Mapping, Sequence

from codecjar.tools.convert.plan import ConversionStrategy, describe_stages
from codecjar.tools.convert.writer import WriteStatistics
from codecjar.tools.dataset.listing import get_stored_bytes
from codecjar.tools.formatting import array_readers, describe_codecs
from codecjar.tools.results import ArrayChange, Report


def build_report(
    strategies: Mapping[str, ConversionStrategy],
    statistics: Mapping[str, WriteStatistics],
    zarr_format: int,
    warnings: Sequence[str],
) -> Report:
    """Summarise how each array was converted and what was written for it. Both mappings are by path."""
    planned = {path: strategy.planned for path, strategy in strategies.items()}
    stored_count = sum(result.stored for result in statistics.values())
    return Report(
        arrays=len(strategies),
        chunks=stored_count,
        missing=sum(array.object_count for array in planned.values()) - stored_count,
        unprotected=tuple(
            path
            for path, array in planned.items()
            if array.object_count and not array.layout().object_chain.plan.finds_damage
        ),
        copied=sum(
            result.written for path, result in statistics.items() if strategies[path].method != "encode"
        ),
        resumed=sum(result.stored - result.written for result in statistics.values()),
        changes={
            path: ArrayChange(
                bytes_before=get_stored_bytes(strategies[path].source),
                bytes_after=statistics[path].nbytes,
                max_error=statistics[path].max_error,
                codecs=describe_codecs(array.codecs),
                readers=array_readers(array.codecs, array.array.dtype, zarr_format),
                stages=describe_stages(strategies[path]),
            )
            for path, array in planned.items()
        },
        warnings=tuple(warnings),
    )
