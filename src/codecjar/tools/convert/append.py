"""Appends the sources of an archive to an existing store, all or nothing.

1. `append_selection` checks the sources against the target, and leaves out those that it has already.
2. The *tail* of each growing array is converted into a staging folder, by the usual stages with `append_job`
   as their last job. The tail begins with the first stored object that the append changes. A value that the
   target cannot hold shows here, while the target is still untouched.
3. The staged objects are copied to the target. Readers see no change, since the arrays keep their old shapes,
   and the part-filled chunks their old values.
4. `append_journal` gives the arrays their new shapes.

On a local store, all of this runs under one lock.
"""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from codecjar.core.missing_values import MissingValues
from codecjar.errors import ConfigError
from codecjar.handles.arguments import StoreLike
from codecjar.sources.variables import SourceWarning
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.archive.api import Archive, format_attribute_names
from codecjar.tools.archive.joined import JoinedVariable
from codecjar.tools.archive.scan import SourceSummary, find_differing_attributes
from codecjar.tools.compare.archive import ArchiveAndStore
from codecjar.tools.compare.arrays import ArrayComparer
from codecjar.tools.convert import append_journal
from codecjar.tools.convert.append_job import AppendJob, Tail
from codecjar.tools.convert.append_journal import Growth
from codecjar.tools.convert.append_selection import NewSourceFinder, check_variables
from codecjar.tools.convert.plan import Constraints, ConversionStrategy, run_stages
from codecjar.tools.convert.report import build_report
from codecjar.tools.convert.target import is_icechunk
from codecjar.tools.convert.temp_store import clear_on_exit, temp_store_location
from codecjar.tools.convert.writer import WriteStatistics
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import METADATA_KEYS, Node, require_readable_nodes, walk
from codecjar.tools.dataset.per_array import (
    resolve_error_bounds,
    resolve_recorded_or_given_bounds,
    without_recorded,
)
from codecjar.tools.dataset.recorded_error import get_recorded_error, largest_recorded_errors
from codecjar.tools.executors import TaskRunner
from codecjar.tools.memory_budget import MemoryBudget
from codecjar.tools.results import Progress, Report

_STAGING_FOLDER = ".codecjar-staging"
"""Where in the target the tails are staged, if there are workers elsewhere and no `temp_store`."""


def check_target(target: StoreLocation) -> None:
    """Raise `ConfigError` unless there is a store that can be appended to."""
    if not any(target.get(list(METADATA_KEYS))):
        raise ConfigError(
            f"there is no zarr array or group at {target} to append to: create it with concat_dim"
        )
    if target.store.read_only or not target.store.supports_deletes:
        raise ConfigError(f"an append must be able to write and delete, and {target} does not allow that")


class _ArrayAppend(NamedTuple):
    """The plan for one growing array.

    Attributes:
        strategy: Converts the tail into the staging folder.
        tail: What the conversion's job needs.
        growth: The array's old and new shape.
        bound: The error allowed in physical units, or `None` if the user gave none.
    """

    strategy: ConversionStrategy
    tail: Tail
    growth: Growth
    bound: float | None


@dataclass(frozen=True)
class Append:
    """One call's append. The attributes are the arguments of `convert`, in their checked forms."""

    archive: Archive
    target: StoreLocation
    max_error: object
    budget: MemoryBudget
    runner: TaskRunner
    progress: Progress | None
    temp_store: StoreLike | os.PathLike[str] | None
    storage_options: Mapping[str, object] | None
    dry_run: bool

    def run(self) -> Report:
        self.archive.check(self.target)
        if self.dry_run:
            return self._run_under_lock()
        # Appends to different groups of one store share its consolidated metadata, and so must share a lock.
        outermost, _ = next(iter(append_journal.find_enclosing_groups(self.target)), (self.target, ""))
        return outermost.run_with_metadata_lock(self._run_under_lock)

    def _run_under_lock(self) -> Report:
        has_finished_earlier = not self.dry_run and self._recover()
        nodes = require_readable_nodes(node for node in walk(self.target) if not node.is_orphan)
        pair = ArchiveAndStore(self.archive, self.target, nodes)
        lengths = check_variables(pair)
        self.runner.check_workers_can_read(self.target)
        bounds = resolve_recorded_or_given_bounds("max_error", self.max_error, nodes)
        recorded = largest_recorded_errors(nodes)
        tolerances = {path: max(bounds.get(path, 0), recorded.get(path, 0)) for path in {*bounds, *recorded}}
        finder = NewSourceFinder(
            pair, lengths, tolerances, ArrayComparer(self.runner, self.budget, None, None)
        )
        summaries = finder.find()
        notes = self._collect_notes(pair)
        step_count = sum(summary.lengths[path] for summary in summaries for path in lengths)
        if not step_count:
            has_steps = any(any(summary.lengths.values()) for summary in self.archive.summaries)
            if has_steps and not finder.coordinates and not has_finished_earlier:
                text = (
                    "nothing was appended, as the target already ends with these values. To append them "
                    "again, give the dimension a coordinate"
                )
                notes.append(SourceWarning("", text))
            return Report(warnings=tuple(map(str, notes)), appended_steps=0)
        if not finder.coordinates and len(summaries) < len(self.archive.summaries):
            text = (
                f"the sources before {summaries[0].name} were skipped, as the target consists of their "
                "values. To append them again, give the dimension a coordinate"
            )
            notes.append(SourceWarning("", text))

        temp_location = self._temp_location()
        plans = self._plan_arrays(pair, summaries, bounds, temp_location)
        statistics = {path: WriteStatistics() for path in plans}
        if not self.dry_run:
            statistics = self._write(nodes, plans, temp_location)
        strategies = {path: plan.strategy for path, plan in plans.items()}
        report = build_report(strategies, statistics, nodes[0].document["zarr_format"], list(map(str, notes)))
        return replace(report, appended_steps=step_count)

    def _recover(self) -> bool:
        """Tidy up after a killed append. Return whether that append has now been finished."""
        if is_icechunk(self.target):  # A session's changes are lost with its process.
            return False
        if self.target.local_path() is not None:  # Under the lock, no other append can be using these.
            self.target.clear(_STAGING_FOLDER)
            self._temp_location().clear()
        return append_journal.recover(self.target)

    def _temp_location(self) -> StoreLocation:
        """Return the folder for the staged tails, and for the intermediate values of a rechunking."""
        # Without a lock, another append may be running, so only a local target's appends share a name.
        name = None
        if self.target.local_path() is not None:
            name = hashlib.sha256(f"append {self.target.name}".encode()).hexdigest()[:16]
        if self.temp_store is None and not self.runner.is_in_process:
            return temp_store_location(self.target.store_path / _STAGING_FOLDER, name, None)
        location = temp_store_location(self.temp_store, name, self.storage_options)
        if location.overlaps(self.target, ""):
            raise ConfigError("temp_store overlaps the target: choose one outside it")
        return location

    def _collect_notes(self, pair: ArchiveAndStore) -> list[SourceWarning]:
        notes = self.archive.notes
        differing = self.archive.differing_attributes.union(
            find_differing_attributes(self.archive.first, pair.store, self.archive.paths)
        )
        if differing:
            text = "the target keeps its attributes, and the sources differ in "
            notes.append(SourceWarning("", text + format_attribute_names(differing)))
        return notes

    def _plan_arrays(
        self,
        pair: ArchiveAndStore,
        summaries: Sequence[SourceSummary],
        bounds: Mapping[str, float],
        temp_location: StoreLocation,
    ) -> dict[str, _ArrayAppend]:
        arrays = {
            path: StoredArray(self.target, pair.nodes[path])
            for path, variable in self.archive.variables.items()
            if variable.axis is not None
        }
        old_steps = {}
        for path, array in arrays.items():
            axis = self.archive.variables[path].axis
            if array.object_shape is None:
                raise ConfigError(f"cannot append to {path or 'the array'}, as its chunks differ in length")
            assert axis is not None
            old_steps[path] = pair.store_length(path) % array.object_shape[axis]
        tails = self.archive.join(summaries, old_steps)
        view = self.archive.open_store(tails)
        self.runner.check_workers_can_read(view)

        # As in a new conversion, integers that may be classes are rounded only if the user singled them out.
        nodes = list(pair.nodes.values())
        given = without_recorded(self.max_error)
        given_bounds = resolve_error_bounds("max_error", given, nodes, skip_categorical=False)
        roundable = resolve_error_bounds("max_error", given, nodes, skip_categorical=True)
        unrounded = given_bounds.keys() - roundable.keys()
        plans = {}
        for joined in tails:
            path = joined.path
            source = StoredArray(view, next(walk(view, path)))
            bound = given_bounds.get(path)
            if bound is None and bounds.get(path):
                # The record is to stay true, so the error that the sources have already counts against it.
                bound = max(bounds[path] - (get_recorded_error(source.node) or 0), 0)
            plans[path] = self._plan_array(
                pair,
                joined,
                source,
                old_steps[path],
                bound,
                temp_location,
                may_round=path not in unrounded,
            )
        return plans

    def _plan_array(
        self,
        pair: ArchiveAndStore,
        joined: JoinedVariable,
        source: StoredArray,
        old_steps: int,
        bound: float | None,
        temp_location: StoreLocation,
        *,
        may_round: bool,
    ) -> _ArrayAppend:
        path, axis = joined.path, joined.description.axis
        assert axis is not None
        node = pair.nodes[path]
        tail_node = replace(node, document=node.document | {"shape": list(source.array.shape)})
        implied = MissingValues(default_fill=source.missing_values.default_fill)
        planned = StoredArray(self.target, tail_node, writing=True, also_missing=implied)
        assert planned.object_shape is not None
        old_shape = pair.store.variable(path).array.shape
        shape = list(source.array.shape)
        shape[axis] += old_shape[axis] - old_steps
        origin = [0] * len(shape)
        origin[axis] = old_shape[axis] // planned.object_shape[axis]

        encoding = pair.store.variable(path).encoding
        is_real_number = encoding.dtype.kind in "iuf" and encoding.dtype.itemsize <= 8
        can_round = may_round and is_real_number and planned.layout().object_chain.plan.is_exact
        tail = Tail(
            existing=StoredArray(self.target, tail_node, writing=True, origin=tuple(origin)),
            encoding=encoding,
            axis=axis,
            old_length=old_steps,
            source=joined,
            pool=self.archive.pool,
            rounding_bound=(bound or 0) if can_round else 0,
        )
        constraints = Constraints(
            keeps_codecs=False,
            must_be_exact=False,
            max_error=math.inf if bound is None else bound,
            encode_job=partial(AppendJob, tail=tail),
        )
        staging = StoreLocation(temp_location.store_path / "tails", writable=True)
        strategy = ConversionStrategy(source, planned, staging, temp_location, self.budget, constraints)
        return _ArrayAppend(strategy, tail, Growth(old_shape, shape, recorded_error=None), bound)

    def _write(
        self, nodes: list[Node], plans: Mapping[str, _ArrayAppend], temp_location: StoreLocation
    ) -> dict[str, WriteStatistics]:
        """Stage the tails, copy them to the target, and commit. Return what the staging wrote, by path."""
        target, runner = self.target, self.runner
        with clear_on_exit(temp_location):
            runner.check_workers_can_write(temp_location, "temp_store")
            statistics = {
                path: run_stages(plan.strategy, "new", runner, self.progress) for path, plan in plans.items()
            }
            growths = {
                path: plan.growth._replace(recorded_error=_new_record(plan, statistics[path].max_error))
                for path, plan in plans.items()
            }
            copies = [self._plan_copy(plan, temp_location) for plan in plans.values()]
            runner.check_workers_can_write(target, "the target")
            if _have_changed(target, nodes):
                raise OSError(f"{target} has changed meanwhile, so nothing was appended: run the call again")
            if is_icechunk(target):
                # Icechunk accepts no chunk beyond an array's shape. Others see nothing until its commit.
                append_journal.write_metadata(target, nodes, growths, consolidate_temporarily=False)
            else:
                append_journal.begin(target)
            for strategy in copies:
                run_stages(strategy, "resume", runner, progress=None)
            if not is_icechunk(target):
                append_journal.commit(target, growths)
        return statistics

    def _plan_copy(self, plan: _ArrayAppend, temp_location: StoreLocation) -> ConversionStrategy:
        """Plan the copy of a staged tail to its place in the target."""
        staging, node = plan.strategy.target_location, plan.strategy.planned.node
        # With the target's documents beside them, the staged chunks are read just as the target's would be.
        keys = [join(node.path, name) for name in METADATA_KEYS]
        staging.put(
            {key: data for key, data in zip(keys, self.target.get(keys), strict=True) if data is not None}
        )
        constraints = Constraints(keeps_codecs=True, must_be_exact=True, max_error=0)
        return ConversionStrategy(
            StoredArray(staging, node),
            plan.tail.existing,
            self.target,
            temp_location,
            self.budget,
            constraints,
        )


def _have_changed(target: StoreLocation, nodes: Sequence[Node]) -> bool:
    """Say whether any array's shape is no longer what it was."""
    shapes = {node.path: node.document.get("shape") for node in walk(target) if not node.problem}
    return any(shapes.get(node.path) != node.document.get("shape") for node in nodes)


def _new_record(plan: _ArrayAppend, largest_change: float) -> float | None:
    """Return the error bound that holds for the old and the new values, or `None` if the record can stay."""
    planned = plan.strategy.planned
    earlier = get_recorded_error(planned.node)
    if earlier is None and not planned.layout().object_chain.plan.is_exact:
        return None  # Nobody knows how much the codecs have changed the old values.
    added = largest_change
    if plan.bound and (largest_change or plan.tail.rounding_bound):
        added = plan.bound
    total = added + (get_recorded_error(plan.strategy.source.node) or 0)
    return total if total > (earlier or 0) else None
