"""The subcommands of `codecjar`.

Each returns its exit status, and its docstring is its `--help` text. Options that a command doesn't name
arrive in `**arguments`, and go to the tool's function as keyword arguments of the same names.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from codecjar._libraries import import_library
from codecjar.cli import options, output, plots
from codecjar.spec import Array, Shape
from codecjar.stores.location import is_url
from codecjar.tools import formatting
from codecjar.tools.compare.api import compare_with_error_maps
from codecjar.tools.convert.api import convert
from codecjar.tools.dataset.subset import Subset
from codecjar.tools.formatting import escape_unprintable
from codecjar.tools.info import info
from codecjar.tools.results import Progress
from codecjar.tools.suggest.api import NotAnArrayError, suggest, suggest_all
from codecjar.tools.verify import verify

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from click._termui_impl import ProgressBar

T = TypeVar("T")


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, no_args_is_help=False)
@click.version_option(version("codecjar"))
def codecjar() -> None:
    """Choose codecs for arrays and datasets; convert, compare, check and describe them.

    A source is a zarr array or group, by path or URL, or a NetCDF, HDF5, TIFF, .npy, .npz or zip file. The
    exit status is 0 when all is well, 1 for damage or a difference, and 2 for an invalid call or data that
    cannot be read.
    """


@codecjar.command("suggest")
@click.argument("array")
@options.subset
@options.codec_selection
@options.plot
@options.common
def suggest_command(array: str, plot: str | None, as_json: bool, **arguments: Any) -> int:
    """Try codecs on ARRAY. For a dataset, this runs suggest-all."""
    arguments = _without_none(arguments)
    # Only `suggest_all` takes these options, or error bounds by name.
    has_dataset_options = bool(arguments.keys() & {"prefer", "include", "exclude"})
    has_named_bounds = any(
        isinstance(arguments.get(name), Mapping) for name in ("max_error", "relative_error")
    )
    if has_dataset_options or has_named_bounds:
        return _suggest_all(array, plot, as_json, arguments)
    if plot:
        plots.check_plot_path(plot)
    try:
        suggestions = suggest(array, **arguments)
    except NotAnArrayError:
        return _suggest_all(array, plot, as_json, arguments)
    _print_result(suggestions, output.format_suggestions(suggestions), as_json)
    if plot:
        labelled = [(formatting.format_pipeline_label(entry.pipeline), entry) for entry in suggestions]
        plots.draw_suggestions(labelled, plot)
    return 0


@codecjar.command("suggest-all")
@click.argument("source")
@options.subset
@options.codec_selection
@options.plot
@options.common
def suggest_all_command(source: str, plot: str | None, as_json: bool, **arguments: object) -> int:
    """Choose codecs for every array of SOURCE."""
    return _suggest_all(source, plot, as_json, _without_none(arguments))


def _suggest_all(source: str, plot: str | None, as_json: bool, arguments: dict[str, Any]) -> int:
    if plot:
        plots.check_plot_path(plot)
    with _progress_bars(default_label="choosing") as progress:
        choices = suggest_all(source, progress=progress, **arguments)
    lines = list(output.format_choices(choices))
    if "readers" not in arguments:
        lines.append(output.format_plugins_hint())
    _print_result(choices, lines, as_json)
    if plot:
        labelled = [
            (f"{path or 'the array'}: {formatting.format_pipeline_label(entry.pipeline)}", entry)
            for path, entry in choices.items()
        ]
        plots.draw_suggestions(labelled, plot)
    return 0


@codecjar.command("info")
@click.argument("source")
@options.common
def info_command(source: str, as_json: bool, storage_options: dict[str, object] | None) -> int:
    """List the arrays of SOURCE, without decoding any."""
    with _progress_bars(default_label="listing") as progress:
        arrays = info(source, progress=progress, storage_options=storage_options)
    result = {"arrays": arrays, "total": output.compute_totals(arrays)}
    _print_result(result, output.format_info(arrays), as_json)
    problems = {path: array.problem for path, array in arrays.items() if array.problem}
    _print_problems("cannot read", problems)
    if any(array.is_damaged for array in arrays.values()):
        return 1
    return 2 if problems else 0


@codecjar.command("verify")
@click.argument("store")
@click.option("--complete", is_flag=True, help="Count a missing chunk as a failure.")
@options.scheduler
@options.common
def verify_command(store: str, as_json: bool, scheduler: str | None, **arguments: Any) -> int:
    """Decode every chunk of STORE."""
    with _connect_to_cluster(scheduler) as executor, _progress_bars(default_label="array") as progress:
        report = verify(store, progress=progress, executor=executor, **arguments)
    _print_result(report, output.format_verification(report), as_json)
    for warning in report.warnings:
        click.echo(escape_unprintable(f"codecjar: warning: {warning}"), err=True)
    _print_problems("could not check", report.unreadable)
    if report.damaged or (report.complete and report.missing_keys):
        return 1
    return 2 if report.unreadable else 0


@codecjar.command("compare")
@click.argument("first", nargs=-1, required=True)
@click.argument("second")
@options.concat_dim
@options.subset
@options.max_error
@options.plot
@options.max_memory
@options.scheduler
@options.common
def compare_command(
    first: tuple[str, ...],
    second: str,
    plot: str | None,
    as_json: bool,
    scheduler: str | None,
    **arguments: Any,
) -> int:
    """Say how FIRST and SECOND differ. Without --max-error, all values must be equal.

    With --concat-dim, each of several sources is compared with the part of SECOND that has its coordinates.
    """
    error_maps: dict[str, tuple[Array, Shape]] = {}  # the comparison fills this in, if there is to be a plot
    if plot:
        plots.check_plot_path(plot)
    with _connect_to_cluster(scheduler) as executor, _progress_bars(default_label="array") as progress:
        subset = Subset.parse(arguments.pop("include"), arguments.pop("exclude"))
        comparison = compare_with_error_maps(
            _one_or_many(first),
            second,
            subset,
            progress=progress,
            executor=executor,
            maps=error_maps if plot else None,
            **arguments,
        )
    _print_result(comparison, output.format_comparison(comparison), as_json)
    if plot:
        plots.draw_errors(comparison, error_maps, plot)
    return 0 if comparison.ok else 1


@codecjar.command("convert")
@click.argument("source", nargs=-1, required=True)
@click.argument("target")
@options.concat_dim
@options.append_dim
@options.subset
@options.layout
@options.codec_selection
@options.resources
@options.common
def convert_command(
    source: tuple[str, ...], target: str, as_json: bool, scheduler: str | None, **arguments: Any
) -> int:
    """Copy SOURCE to TARGET, a zarr store. If it is interrupted, run it again.

    With --concat-dim it joins several sources, and with --append-dim it adds them to an existing TARGET.

    If you give an error bound, --readers or --prefer, it chooses codecs for the arrays that --codecs does not
    cover, and prints its choices. Without --readers, it chooses codecs that any zarr library reads.
    """
    with _connect_to_cluster(scheduler) as executor, _progress_bars(default_label="array") as progress:
        report = convert(
            _one_or_many(source), target, progress=progress, executor=executor, **_without_none(arguments)
        )
    format_report = output.format_dry_run if arguments["dry_run"] else output.format_conversion
    lines = list(format_report(report))
    chose_codecs = any(arguments[name] is not None for name in ("max_error", "relative_error", "prefer"))
    if chose_codecs and arguments["readers"] is None and arguments["append_dim"] is None:
        lines.insert(-1, output.format_plugins_hint())  # The last line stays the summary.
    _print_result(report, lines, as_json)
    return 0


def _one_or_many(sources: tuple[str, ...]) -> str | list[str | Path]:
    """Return the only source, or else a list that the tools cannot mistake for an array of text."""
    if len(sources) == 1:
        return sources[0]
    return [source if is_url(source) else Path(source) for source in sources]


def _connect_to_cluster(address: str | None) -> AbstractContextManager["Executor | None"]:
    """Return a context manager that gives a dask client as the executor, or `None` without an address."""
    if address is None:
        return nullcontext()
    distributed = import_library("distributed")
    client: AbstractContextManager[Executor] = distributed.Client(address, set_as_default=False)
    return client


def _without_none(arguments: Mapping[str, T | None]) -> dict[str, T]:
    """Drop the options that were not given, so that the tool's own defaults apply."""
    return {name: value for name, value in arguments.items() if value is not None}


def _print_result(result: object, lines: Iterable[str], as_json: bool) -> None:
    """Print either `result` as JSON, or the `lines` that describe it."""
    if as_json:
        click.echo(output.as_json(result))
        return
    for line in lines:
        click.echo(escape_unprintable(line))


def _print_problems(summary: str, problems: Mapping[str, str]) -> None:
    """Print one line on stderr with the problem at each path, if there are any."""
    if not problems:
        return
    reasons = "; ".join(f"{path or 'the root'}: {reason}" for path, reason in problems.items())
    message = f"codecjar: {summary} {reasons}"
    if "is not installed" in reasons:  # the tools report problems only as text, so there is no type to check
        message += ". --import loads a module that defines a codec"
    click.echo(escape_unprintable(message), err=True)


@contextmanager
def _progress_bars(default_label: str) -> Iterator[Progress | None]:
    """Yield a progress callback that draws a bar for each array, or `None` if stderr is not a terminal.

    A bar's label is the array's path, or `default_label` if the path is empty.
    """
    bars: dict[tuple[str, int], ProgressBar[int]] = {}
    with ExitStack() as current_bar:

        def show_progress(path: str, done: int, total: int) -> None:
            if (path, total) not in bars:
                current_bar.close()
                label = escape_unprintable(path) or default_label
                new_bar = click.progressbar(length=total, label=label, file=sys.stderr)
                bars[path, total] = current_bar.enter_context(new_bar)
            bar = bars[path, total]
            bar.update(done - bar.pos)

        yield show_progress if sys.stderr.isatty() else None
