"""The commands and their flags."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from caffe_on_torch import CaffeError, __version__, allocator, glog

from . import flags, tools

log = logging.getLogger("caffe_on_torch.cli")


@click.group(commands=tools.COMMANDS)
@click.version_option(__version__, message="caffe-on-torch %(version)s")
def cot() -> None:
    """Caffe, running on PyTorch. Write `cot` where you wrote `caffe`.

    Flags take one dash or two, and go before or after the command. New here? Try `cot demo`.
    """


def _run(
    name: str, required: Sequence[str], log_dir: str | None, minloglevel: int, **given: Any
) -> None:
    for flag in required:
        if not given[flag]:
            raise click.UsageError(f"--{flag} is required.")
    glog.start(log_dir, minloglevel)
    from . import commands

    allocator.keep_freed_memory()
    getattr(commands, name)(**given)


@cot.command()
@flags.options(
    "solver", "snapshot", "weights", "gpu", "level", "stage", "sigint_effect", "sighup_effect"
)
def train(**given: Any) -> None:
    """Train or fine-tune a model."""
    if given["snapshot"] and given["weights"]:
        raise click.UsageError("give --snapshot to resume, or --weights to fine-tune, not both.")
    _run("train", ["solver"], **given)


@cot.command()
@flags.options("model", "weights", "iterations", "gpu", "level", "stage")
def test(**given: Any) -> None:
    """Score a model."""
    _run("test", ["model", "weights"], **given)


@cot.command()
@flags.options("model", "iterations", "phase", "gpu", "level", "stage")
def time(**given: Any) -> None:
    """Time each layer, and the whole tuned step."""
    _run("time", ["model"], **given)


@cot.command("device_query")
@flags.options("gpu")
def device_query(**given: Any) -> None:
    """Describe the GPUs, or the CPU if there is none."""
    _run("device_query", [], **given)


@cot.command()
@click.argument("folder", metavar="[DIR]", default="cot-demo", type=click.Path(path_type=Path))
@flags.options("gpu")
def demo(**given: Any) -> None:
    """Write a small Caffe project into DIR (default cot-demo), and train it."""
    _run("demo", [], **given)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        respelled = flags.respell(sys.argv[1:] if arguments is None else arguments)
        cot.main(respelled, "cot", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(1)  # as gflags does
    except click.Abort:
        sys.exit(130)
    except CaffeError as error:
        log.error(str(error))
        sys.exit(1)
