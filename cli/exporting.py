"""`cot export`."""

from typing import Any

import click

from caffe_on_torch import glog

from . import flags, plugins


def _shapes(context: click.Context, option: click.Parameter, values: Any) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, sizes = value.rpartition("=")
        if not (name and all(size.strip().isdecimal() for size in sizes.split(","))):
            raise click.BadParameter(f"{value!r} is not like data=1,3,224,224.")
        shapes[name] = [int(size) for size in sizes.split(",")]
    return shapes


@click.command()
@click.option("--model", metavar="FILE", help="The net's prototxt. Weights alone need none.")
@click.option("--weights", metavar="FILE", help="A .caffemodel or .caffemodel.h5.")
@click.option("--output", metavar="FILE", required=True, help="Its name gives the format.")
@click.option("--outputs", metavar="BLOB[,...]", help="Export these blobs, not the net's outputs.")
@click.option(
    "--input_shape",
    "input_shapes",
    metavar="NAME=N,C,H,W",
    multiple=True,
    callback=_shapes,
    help="An input's shape, in place of the prototxt's or the data's. May be repeated.",
)
@click.option("--level", type=int, default=0, help="The net's level.")
@click.option("--stage", metavar="STAGE[,...]", help="The net's stages.")
@click.option(
    "--strict/--nostrict", default=True, help="Refuse a layer that the weights leave unfilled."
)
@plugins.option
@flags.tool_options()
def export(
    log_dir: str | None, minloglevel: int, outputs: str | None, stage: str | None, **given: Any
) -> None:
    """Write a model as .onnx, .py or .pt2, or convert its weights.

    A model is exported in its deploy form, then run and compared with the source net. Weights
    alone go to .safetensors, .npz, .caffemodel or .caffemodel.h5.
    """
    glog.start(log_dir, max(minloglevel, 1))  # the lines of building a net would bury the report
    from caffe_on_torch.export.exporter import export_model

    click.echo(export_model(outputs=flags.split(outputs), stages=flags.split(stage), **given))


COMMANDS: list[click.Command] = [export]
