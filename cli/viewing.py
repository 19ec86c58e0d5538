"""`cot inspect`, `draw`, `plot` and `compare`. Each imports only what it needs."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from . import flags

_DEPARTS = 2  # the exit status; bad input has 1
_command = flags.command(least_level=1)  # the lines of building a net would bury a report
_SHAPE = flags.shape_option("shapes", "The shape of an input, or of a top that cannot be known.")
_JSON = click.option("--json/--nojson", help="Print JSON, for scripts.")
_PHASE = {"phase": "The net's phase.  [default: TEST]"}


def _show(report: Mapping[str, Any], as_json: bool) -> None:
    import json

    from . import tables

    click.echo(json.dumps(report) if as_json else "\n".join(tables.lines(report)))


@_command
@click.argument("file")
@_JSON
@click.option("--text/--notext", help="Print a binary file as protobuf text.")
@_SHAPE
@click.option(
    "--records",
    type=click.IntRange(min=0),
    metavar="N",
    default=1000,
    show_default=True,
    help="How many of a database's records to decode.",
)
@flags.net_options("phase", "level", "stage", **_PHASE)
def inspect(file: str, json: bool, text: bool, stage: str | None, **given: Any) -> None:
    """Say what is in any Caffe file.

    FILE is a net, a solver, weights, a solver state, a mean or a database.
    """
    if json and text:
        raise click.UsageError("give --json or --text, not both.")
    if text:
        from caffe_on_torch.inspection.printing import as_text

        sys.stdout.writelines(as_text(file))
        sys.stdout.flush()  # here, where click is ready for a closed pipe
    else:
        from caffe_on_torch import inspection

        _show(inspection.inspect(file, stages=flags.split(stage), **given), json)


@_command
@click.argument("net")
@click.argument("output", metavar="OUT")
@click.option(
    "--rankdir",
    type=click.Choice(["TB", "LR", "BT", "RL"]),
    default="TB",
    show_default=True,
    help="From top to bottom, from left to right...",
)
@click.option("--blobs/--noblobs", help="Draw as pycaffe does, with a node for each blob.")
@_SHAPE
@flags.net_options("phase", "level", "stage", **_PHASE)
def draw(net: str, output: str, rankdir: str, blobs: bool, stage: str | None, **given: Any) -> None:
    """Draw a net's prototxt as OUT.svg, .png, .pdf..."""
    from caffe_on_torch.inspection import drawing, nets

    choices = nets.Choices(stages=flags.split(stage), **given)
    drawing.draw(net, output, choices, rankdir, blobs)


@_command
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="FILE", help="A .png, .svg, .pdf or .csv.")
@click.option("--label", metavar="NAME", multiple=True, help="Give one for each LOG.")
@click.option("--only", metavar="SERIES", multiple=True, help="Such as 'test/*'. May be repeated.")
def plot(logs: Sequence[str], output: str | None, label: Sequence[str], only: Any) -> None:
    """Plot training logs, ours or Caffe's.

    Without -o, print them as CSV. Join the logs of a resumed run with commas: first.log,second.log.
    """
    from caffe_on_torch.curves import plot, runs, sheet

    if len(label) not in (0, len(logs)):
        raise click.UsageError(f"there are {len(logs)} logs and {len(label)} labels.")
    found = []
    for log, name in zip(logs, label or logs, strict=True):
        if Path(log).suffix[1:].lower() in plot.FORMATS:
            raise click.UsageError(f"{log} is not a log. To write it, give -o before its name.")
        found += runs.read_runs([log] if os.path.exists(log) else flags.split(log) or [log], name)
    found = runs.select(found, only) if only else found
    if output:
        plot.save(found, output)
    else:
        click.echo(sheet.format_csv(found), nl=False)


@_command
@click.argument("dump", metavar="DUMP.npz")
@click.option(
    "--tolerance",
    type=float,
    default=1e-4,
    show_default=True,
    help="The largest error that still agrees, as a share of a blob's largest value.",
)
@_JSON
@flags.net_options("model", "weights", "phase", "level", "stage", "gpu", **_PHASE)
def compare(
    dump: str,
    model: str | None,
    weights: str | None,
    json: bool,
    tolerance: float,
    phase: str | None,
    level: int | None,
    stage: str | None,
    gpu: str | None,
) -> None:
    """Check a net against another runtime's blobs.

    The exit status is 0 if all blobs agree, 2 if any departs, and 1 for bad input.
    """
    if not model:
        raise click.UsageError("--model is required.")
    from caffe_on_torch.inspection import comparing
    from caffe_on_torch.plain import printable

    from .process import first_device

    report = comparing.compare(
        model,
        flags.split(weights),
        dump,
        tolerance=tolerance,
        phase=phase or "TEST",
        level=level or 0,
        stages=flags.split(stage),
        device=first_device(gpu),
    )
    if json:
        _show(report, as_json=True)
    else:
        verdict = ("agrees", "first_blob", "first_layers")
        _show({key: value for key, value in report.items() if key not in verdict}, as_json=False)
        click.echo(printable(comparing.verdict(report)))
    if not report["agrees"]:
        sys.exit(_DEPARTS)


COMMANDS = [inspect, draw, plot, compare]
