"""Caffe's tools. Each imports only what it needs, and only extract_features needs torch."""

import logging
import random
from typing import Any

import click

from . import flags
from .progress import progress_bar

log = logging.getLogger("caffe_on_torch.cli")


@flags.command()
@flags.tool_options(
    "backend",
    "gray",
    "shuffle",
    "resize_height",
    "resize_width",
    "check_size",
    "encoded",
    "encode_type",
)
@click.argument("root", metavar="ROOTFOLDER/")
@click.argument("listfile")
@click.argument("db_name")
def convert_imageset(
    listfile: str, db_name: str, backend: str, shuffle: bool, **given: Any
) -> None:
    """Convert a list of images to a database.

    Each line of LISTFILE holds a file's name under ROOTFOLDER/, a space, and its label.
    """
    from caffe_on_torch.data.imageset import ImageSet
    from caffe_on_torch.data.lists import read_image_list
    from caffe_on_torch.data.writers import write_database

    options, images = ImageSet(**given), read_image_list(listfile)
    if shuffle:
        log.info("Shuffling data")
        random.shuffle(images)
    log.info(f"A total of {len(images)} images.")
    with progress_bar("Converting", 0, len(images), unit="images") as advance:
        write_database(db_name, backend.upper(), options.records(images, advance))


@flags.command()
@flags.tool_options("backend")
@click.argument("input_db")
@click.argument("output_file", required=False)
def compute_image_mean(input_db: str, output_file: str | None, backend: str) -> None:
    """Compute the mean image of a database."""
    from caffe_on_torch.data import mean

    mean.compute_image_mean(input_db, backend.upper(), output_file)


@flags.command()
@click.argument("weights")
@click.argument("model")
@click.argument("blobs", metavar="BLOB[,...]")
@click.argument("databases", metavar="DB[,...]")
@click.argument("batches", type=click.IntRange(min=1))
@click.argument("db_type", type=flags.BACKEND)
@click.argument("mode", type=click.Choice(["CPU", "GPU"]), default="CPU")
@click.argument("device_id", type=click.IntRange(min=0), default=0)
def extract_features(
    weights: str,
    model: str,
    blobs: str,
    databases: str,
    batches: int,
    db_type: str,
    mode: str,
    device_id: int,
) -> None:
    """Store a net's blobs in databases."""
    names, paths = flags.split(blobs), flags.split(databases)
    if not 0 < len(names) == len(paths):
        raise click.UsageError(
            f"there are {len(names)} blobs and {len(paths)} databases. Give one for each blob."
        )
    from caffe_on_torch import allocator
    from caffe_on_torch.devices import choose_device
    from caffe_on_torch.net import features, load

    allocator.keep_freed_memory()
    device = choose_device(f"cuda:{device_id}" if mode == "GPU" else None)
    net = load(model, weights, outputs=names).to(device)
    targets = list(zip(names, paths, strict=True))
    with progress_bar("Extracting", 0, batches, unit="batches") as advance:
        features.extract_features(net, targets, batches, db_type.upper(), advance)


@flags.command()
@flags.tool_options("backend")
@click.argument("images")
@click.argument("labels")
@click.argument("db_name")
def convert_mnist_data(images: str, labels: str, db_name: str, backend: str) -> None:
    """Convert MNIST's unpacked files to a database."""
    from caffe_on_torch.data import classics

    classics.convert_mnist_data(images, labels, db_name, backend.upper())


@flags.command()
@click.argument("input_folder")
@click.argument("output_folder")
@click.argument("db_type", type=flags.BACKEND)
def convert_cifar_data(input_folder: str, output_folder: str, db_type: str) -> None:
    """Convert CIFAR-10 to two databases."""
    from caffe_on_torch.data import classics

    classics.convert_cifar_data(input_folder, output_folder, db_type)


def _upgrade(name: str, what: str) -> click.Command:
    @click.argument("source", metavar="IN")
    @click.argument("target", metavar="OUT")
    def upgrade(source: str, target: str) -> None:
        from caffe_on_torch.proto import upgrade_files

        getattr(upgrade_files, name)(source, target)

    upgrade.__name__, upgrade.__doc__ = name, f"Upgrade {what}."
    return flags.command()(upgrade)


COMMANDS = [
    convert_imageset,
    compute_image_mean,
    extract_features,
    convert_mnist_data,
    convert_cifar_data,
    _upgrade("upgrade_net_proto_text", "an old net's prototxt"),
    _upgrade("upgrade_net_proto_binary", "an old .caffemodel"),
    _upgrade("upgrade_solver_proto_text", "an old solver's prototxt"),
]
