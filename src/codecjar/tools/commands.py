"""The subcommands of `codecjar`. Each returns its exit status."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import click

from codecjar.tools import spelling
from codecjar.tools.convert import convert
from codecjar.tools.report import Progress, Report
from codecjar.tools.suggest import suggest
from codecjar.tools.text import printable
from codecjar.tools.verify import verify

_as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, no_args_is_help=False)
@click.version_option(version("codecjar"))
def codecjar() -> None:
    """Choose codecs for an array, check a zarr store, or convert one.

    The exit status is 0 when all is well, 1 for damage, and 2 for a wrong call or a missing codec.
    """


@codecjar.command("suggest")
@click.argument("array")
@click.option("--max-error", type=float, help="Allow lossy codecs, within this absolute error.")
@click.option("--relative-error", type=float, help="Likewise, as a share of the range of the values.")
@click.option(
    "--readers", metavar="any|zarr-python", help="Only what these read with nothing more installed."
)
@click.option("--zarr-format", type=click.IntRange(2, 3), metavar="2|3", help="The format to be stored in.")
@_as_json
def suggest_command(array: str, as_json: bool, **wishes: Any) -> int:
    """Try codecs on ARRAY, a .npy file or a zarr array."""
    found = suggest(array, **wishes)
    if as_json:
        _print_json([{**vars(entry), "pipeline": spelling.spell(entry.pipeline)} for entry in found])
        return 0
    _print(f"{'ratio':>8} {'encode MB/s':>12} {'decode MB/s':>12} {'error':>9}  {'readers':<24} codecs")
    for entry in found:
        figures = (
            f"{entry.ratio:8.2f} {entry.encode_speed:12.0f} {entry.decode_speed:12.0f} {entry.error:9.3g}"
        )
        _print(f"{figures}  {entry.readers:<24} {spelling.spell(entry.pipeline)}")
    _print(
        "",
        "The smallest, for Python or for --codecs:",
        f"cj.Pipeline([{spelling.spell(found[0].pipeline, 'cj.')}])",
    )
    return 0


@codecjar.command("verify")
@click.argument("store")
@_as_json
def verify_command(store: str, as_json: bool) -> int:
    """Decode every chunk of STORE, an array or a group."""
    with _bars() as progress:
        report = verify(store, progress=progress)
    _show(report, as_json, f"{len(report.damaged):,} damaged")
    if report.unreadable:
        reasons = "; ".join(f"{path or 'the array'}: {why}" for path, why in report.unreadable.items())
        click.echo(printable(f"codecjar: could not check {reasons}"), err=True)
    return 1 if report.damaged else 2 if report.unreadable else 0


def _lengths(context: Any, option: Any, text: str | None) -> Any:
    if text is None or (text.lower() == "none" and option.name == "shards"):
        return None if text is None else False
    if not re.fullmatch(r"[(\[]?\s*\d+(\s*[,x ]\s*\d+)*\s*,?\s*[)\]]?", text.strip()):
        raise click.BadParameter(f"{text!r} is not a list of lengths, such as 100,100")
    lengths = tuple(map(int, re.findall(r"\d+", text)))
    return lengths[0] if text.strip().isdigit() else lengths


@codecjar.command("convert")
@click.argument("source")
@click.argument("target")
@click.option("--codecs", help='New codecs, such as "Shuffle(), Zstd(level=5)", or what suggest prints.')
@click.option("--zarr-format", type=click.IntRange(2, 3), metavar="2|3", help="The new format.")
@click.option(
    "--chunks", callback=_lengths, help="A new chunk shape such as 100,100, or one length for all axes."
)
@click.option("--shards", callback=_lengths, help="A new shard shape, or none.")
@_as_json
def convert_command(source: str, target: str, codecs: str | None, as_json: bool, **changes: Any) -> int:
    """Copy SOURCE, an array or a group, to TARGET. If it is interrupted, run it again."""
    pipeline = None if codecs is None else spelling.parse(codecs)
    with _bars() as progress:
        report = convert(source, target, codecs=pipeline, progress=progress, **changes)
    _show(report, as_json, f"{report.copied:,} copied without decoding, {report.resumed:,} already there")
    return 0


def _show(report: Report, as_json: bool, summary: str) -> None:
    if as_json:
        _print_json({"ok": report.ok, **dataclasses.asdict(report)})
        return
    _print(*(f"damaged: {key}: {problem}" for key, problem in report.damaged.items()))
    _print(
        *(
            f"no checksum protects {path or 'the array'}, so damage can pass unseen"
            for path in report.unprotected
        )
    )
    counts = f"{report.arrays:,} array{'s' * (report.arrays != 1)}, {report.chunks:,} stored chunks or shards"
    _print(f"{counts}: {summary}; {report.missing:,} missing, which read as the fill value")


def _print(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def _print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


@contextmanager
def _bars() -> Iterator[Progress | None]:
    """Yield a function that draws one bar for each array, if there is a terminal to draw on."""
    bars: dict[str, Any] = {}
    with ExitStack() as stack:

        def progress(path: str, done: int, total: int) -> None:
            if path not in bars:
                stack.close()
                bar = click.progressbar(length=total, label=printable(path) or "array", file=sys.stderr)
                bars[path] = stack.enter_context(bar)
            bars[path].update(done - bars[path].pos)

        yield progress if sys.stderr.isatty() else None
