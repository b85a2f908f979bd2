"""Works out which error bound each array of a conversion's target should record."""

from collections.abc import Mapping

from codecjar.sources.variables import SourceWarning
from codecjar.tools.convert.target_metadata import RequestedChanges
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.recorded_error import RECORDED_ERROR_ATTRIBUTE, get_recorded_error
from codecjar.validation.plan import Effect


def plan_recorded_errors(
    sources: Mapping[str, StoredArray],
    targets: Mapping[str, StoredArray],
    changes: RequestedChanges,
    bounds: Mapping[str, float],
) -> tuple[dict[str, float | None], list[SourceWarning]]:
    """Return the new record of each array whose record must change, and any warnings.

    An array's record is the sum of the bounds of all its lossy conversions. If this conversion may change
    values by an unknown amount, the source's record would be false for the target, so it becomes `None`.

    Args:
        sources: The arrays of the source, by path.
        targets: The planned arrays of the target, by path.
        changes: How the target is to differ from the source.
        bounds: The error allowed in physical units, for the arrays that have a bound.
    """
    records: dict[str, float | None] = {}
    warnings = []
    for path, target in targets.items():
        earlier = get_recorded_error(sources[path].node)
        may_need_record = earlier is not None or bounds.get(path) or target.rounding is not None
        if not may_need_record or not _may_change_values(sources[path], target, changes):
            continue
        bound = bounds.get(path, _rounding_bound(target))
        if bound:
            records[path] = (earlier or 0.0) + bound
        elif bound is None and earlier is not None:
            records[path] = None
            text = (
                f"its attribute {RECORDED_ERROR_ATTRIBUTE!r} is left out, as its lossy codecs add an unknown "
                "error. To keep a record, give max_error"
            )
            warnings.append(SourceWarning(path, text))
    return records, warnings


def _may_change_values(source: StoredArray, target: StoredArray, changes: RequestedChanges) -> bool:
    if not target.object_count:
        return False
    layout = target.layout()
    if target.path in changes.codecs:
        return not layout.object_chain.plan.is_exact
    # The array keeps its codecs, so its values pass through them again only if its chunks change.
    is_rechunked = source.object_shape is None or source.array.chunks != target.array.chunks
    return is_rechunked and layout.object_chain.round_trip.may_accumulate_error


def _rounding_bound(target: StoredArray) -> float | None:
    """Return the bound of the array's `Round` in physical units, if nothing else affects the error."""
    stages = target.layout().object_chain.plan.all_stages()
    inexact = [stage for stage in stages if stage.effect is not Effect.EXACT]
    if target.rounding is None or len(inexact) != 1 or not inexact[0].input_context.has_original_values:
        return None
    return target.rounding.max_error * abs(target.encoding.scale)
