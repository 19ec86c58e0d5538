"""`cot export`."""

from typing import Any

import click

from . import flags


@flags.command(least_level=1)  # the lines of building a net would bury the report
@click.option("-o", "--output", metavar="FILE", required=True, help="Its name gives the format.")
@click.option("--outputs", metavar="BLOB[,...]", help="Export these blobs, not the net's outputs.")
@flags.shape_option("input_shapes", "An input's shape, in place of the prototxt's or the data's.")
@click.option(
    "--strict/--nostrict", default=True, help="Refuse a layer that the weights leave unfilled."
)
@click.option("--weights", metavar="FILE", help="A .caffemodel or .caffemodel.h5.")
@flags.net_options("model", "level", "stage", model="The net's prototxt. Weights alone need none.")
def export(
    model: str | None,
    weights: str | None,
    outputs: str | None,
    level: int | None,
    stage: str | None,
    **given: Any,
) -> None:
    """Write a model as .onnx, .py or .pt2, or convert its weights.

    A model is exported in its deploy form, then run and compared with the source net. Weights
    alone go to .safetensors, .npz, .caffemodel or .caffemodel.h5.
    """
    from caffe_on_torch.export.exporter import export_model

    given |= {"outputs": flags.split(outputs), "level": level or 0, "stages": flags.split(stage)}
    click.echo(export_model(model or None, weights or None, **given))
