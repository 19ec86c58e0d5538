"""The commands and their flags."""

import errno
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from caffe_on_torch import CaffeError, __version__, glog, limits

from . import exporting, flags, tools, viewing

log = logging.getLogger("caffe_on_torch.cli")

_RUNNING = ("gpu", "precision", "compile", "level", "stage")


@click.group(commands=[*tools.COMMANDS, *viewing.COMMANDS, exporting.export])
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
    if name == "train" and os.environ.get("LOCAL_RANK") and os.environ.get("RANK", "0") != "0":
        log_dir, minloglevel = None, 2  # only rank 0 logs
    glog.start(log_dir, minloglevel)
    from caffe_on_torch import allocator

    from . import commands, process, workers

    allocator.keep_freed_memory()
    if name == "train" and (count := process.workers_needed(given["gpu"])):
        workers.launch(count, click.get_current_context().obj)
    else:
        getattr(commands, name)(**given)


@cot.command()
@flags.options("solver", "snapshot", "weights", *_RUNNING, "sigint_effect", "sighup_effect")
@click.option("--tensorboard", metavar="DIR", help="Also write the log's scalars for TensorBoard.")
def train(**given: Any) -> None:
    """Train or fine-tune a model."""
    if given["snapshot"] not in (None, "", "latest") and given["weights"]:
        raise click.UsageError("give --snapshot to resume, or --weights to fine-tune, not both.")
    _run("train", ["solver"], **given)


@cot.command()
@flags.options("model", "weights", "iterations", *_RUNNING)
def test(**given: Any) -> None:
    """Score a model."""
    _run("test", ["model", "weights"], **given)


@cot.command()
@flags.options("model", "iterations", "phase", *_RUNNING)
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
        arguments = sys.argv[1:] if arguments is None else arguments
        respelled = flags.respell(arguments, cot.commands.values())
        cot.main(respelled, "cot", standalone_mode=False, obj=arguments)
    except click.ClickException as error:
        error.show()
        sys.exit(1)  # as gflags does
    except click.Abort:
        sys.exit(130)
    except CaffeError as error:
        log.error(str(error))
        sys.exit(1)
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:  # such as under stdout
            glog.forgive(sys.__stdout__)
            sys.exit(f"Error: {error.strerror}.")
        if not limits.is_out_of_memory(error):
            raise
        where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        detail = str(error).partition("\n")[0]
        log.error(f"Out of memory{where}. Check the sizes, or use a smaller batch. {detail}")
        sys.exit(1)
