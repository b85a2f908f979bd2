"""The subcommands of `codecjar`. Each returns its exit status."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import click

from codecjar._libraries import import_library
from codecjar.cli import options, output, plots
from codecjar.tools import formatting
from codecjar.tools.compare.api import compare_with_error_maps
from codecjar.tools.convert.api import convert
from codecjar.tools.dataset.subset import Subset
from codecjar.tools.formatting import escape_unprintable
from codecjar.tools.info import info
from codecjar.tools.results import Progress
from codecjar.tools.suggest.api import NotAnArrayError, suggest, suggest_all
from codecjar.tools.verify import verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, no_args_is_help=False)
@click.version_option(version("codecjar"))
def codecjar() -> None:
    """Choose codecs for arrays and datasets; convert, compare, check and describe them.

    A source is a zarr array or group, by path or URL, or a NetCDF, HDF5, TIFF, .npy, .npz or zip file. The
    exit status is 0 when all is well, 1 for damage or a difference, and 2 for a wrong call or what cannot be
    read.
    """


@codecjar.command("suggest")
@click.argument("array")
@options.subset
@options.codec_selection
@options.plot
@options.common
def suggest_command(array: str, plot: str | None, as_json: bool, **wishes: Any) -> int:
    """Try codecs on ARRAY. For a dataset, this is suggest-all."""
    wishes = _given(wishes)
    if wishes.keys() & {"prefer", "include", "exclude"} or any(
        isinstance(wishes.get(name), Mapping) for name in ("max_error", "relative_error")
    ):
        return _suggest_all(array, plot, as_json, wishes)
    if plot:
        plots.check_plot_path(plot)
    try:
        found = suggest(array, **wishes)
    except NotAnArrayError:
        return _suggest_all(array, plot, as_json, wishes)
    _show(found, output.format_suggestions(found), as_json)
    if plot:
        plots.draw_suggestions(
            [(formatting.format_pipeline_label(entry.pipeline), entry) for entry in found], plot
        )
    return 0


@codecjar.command("suggest-all")
@click.argument("source")
@options.subset
@options.codec_selection
@options.plot
@options.common
def suggest_all_command(source: str, plot: str | None, as_json: bool, **wishes: Any) -> int:
    """Choose codecs for every array of SOURCE."""
    return _suggest_all(source, plot, as_json, _given(wishes))


def _suggest_all(source: str, plot: str | None, as_json: bool, wishes: dict[str, Any]) -> int:
    if plot:
        plots.check_plot_path(plot)
    with _bars("choosing") as progress:
        found = suggest_all(source, progress=progress, **wishes)
    _show(found, output.format_choices(found), as_json)
    if plot:
        labels = (
            f"{path or 'the array'}: {formatting.format_pipeline_label(entry.pipeline)}"
            for path, entry in found.items()
        )
        plots.draw_suggestions(list(zip(labels, found.values(), strict=True)), plot)
    return 0


@codecjar.command("info")
@click.argument("source")
@options.common
def info_command(source: str, as_json: bool, storage_options: Any) -> int:
    """List the arrays of SOURCE, without decoding any."""
    with _bars("listing") as progress:
        found = info(source, progress=progress, storage_options=storage_options)
    _show({"arrays": found, "total": output.compute_totals(found)}, output.format_info(found), as_json)
    problems = {path: each.problem for path, each in found.items() if each.problem}
    _complain("cannot read", problems)
    return 1 if any(each.is_damaged for each in found.values()) else 2 if problems else 0


@codecjar.command("verify")
@click.argument("store")
@click.option("--complete", is_flag=True, help="A missing chunk is a fault.")
@options.scheduler
@options.common
def verify_command(store: str, as_json: bool, scheduler: str | None, **settings: Any) -> int:
    """Decode every chunk of STORE."""
    with _cluster(scheduler) as executor, _bars("array") as progress:
        report = verify(store, progress=progress, executor=executor, **settings)
    _show(report, output.format_verification(report), as_json)
    for warning in report.warnings:
        click.echo(escape_unprintable(f"codecjar: warning: {warning}"), err=True)
    _complain("could not check", report.unreadable)
    return 1 if report.damaged or (report.complete and report.missing_keys) else 2 if report.unreadable else 0


@codecjar.command("compare")
@click.argument("first")
@click.argument("second")
@options.subset
@options.max_error
@options.plot
@options.max_memory
@options.scheduler
@options.common
def compare_command(
    first: str, second: str, plot: str | None, as_json: bool, scheduler: str | None, **settings: Any
) -> int:
    """Say how FIRST and SECOND differ. Without --max-error, only equality is ok."""
    maps: Any = {} if plot else None
    if plot:
        plots.check_plot_path(plot)
    with _cluster(scheduler) as executor, _bars("array") as progress:
        subset = Subset.parse(settings.pop("include"), settings.pop("exclude"))
        found = compare_with_error_maps(
            first, second, subset, progress=progress, executor=executor, maps=maps, **settings
        )
    _show(found, output.format_comparison(found), as_json)
    if plot:
        plots.draw_errors(found, maps, plot)
    return 0 if found.ok else 1


@codecjar.command("convert")
@click.argument("source")
@click.argument("target")
@options.subset
@options.layout
@options.codec_selection
@options.resources
@options.common
def convert_command(source: str, target: str, as_json: bool, scheduler: str | None, **changes: Any) -> int:
    """Copy SOURCE to TARGET, a zarr store. If it is interrupted, run it again.

    With an error, --readers or --prefer, it chooses the codecs that aren't given, and prints its choices.
    """
    with _cluster(scheduler) as executor, _bars("array") as progress:
        report = convert(source, target, progress=progress, executor=executor, **_given(changes))
    _show(
        report, (output.format_dry_run if changes["dry_run"] else output.format_conversion)(report), as_json
    )
    return 0


def _cluster(address: str | None) -> AbstractContextManager[Any]:
    return (
        nullcontext()
        if address is None
        else import_library("distributed").Client(address, set_as_default=False)
    )


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _show(result: Any, lines: Iterable[str], as_json: bool) -> None:
    for line in [output.as_json(result)] if as_json else map(escape_unprintable, lines):
        click.echo(line)


def _complain(verb: str, problems: Mapping[str, str]) -> None:
    if problems:
        reasons = "; ".join(f"{path or 'the root'}: {why}" for path, why in problems.items())
        hint = ". --import loads a module that defines a codec" * ("is not installed" in reasons)
        click.echo(escape_unprintable(f"codecjar: {verb} {reasons}{hint}"), err=True)


@contextmanager
def _bars(nameless: str) -> Iterator[Progress | None]:
    """Yield a function that draws one bar for each array, if there is a terminal to draw on."""
    bars: dict[tuple[str, int], Any] = {}
    with ExitStack() as stack:

        def progress(path: str, done: int, total: int) -> None:
            if (path, total) not in bars:
                stack.close()
                bar = click.progressbar(
                    length=total, label=escape_unprintable(path) or nameless, file=sys.stderr
                )
                bars[path, total] = stack.enter_context(bar)
            bars[path, total].update(done - bars[path, total].pos)

        yield progress if sys.stderr.isatty() else None
