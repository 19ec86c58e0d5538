import platform
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import click
import torch

from benchmarks import detectors, layers, models, sources
from benchmarks.contestants import Bench
from benchmarks.nets import CASES

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
TITLES = {
    "training": "One SGD training step, in ms. Speed-ups are geometric means.",
    "inference": "Inference at batch 1, in ms. Speed-ups are geometric means.",
    "layers": "One layer, forward and backward, in ms.",
    "sources": "Data sources alone.",
    "detectors": "Detectors with their post-processing, in ms.",
    "start": "Start-up.",
}


def start_up():
    run = partial(Bench(Path.cwd(), None, "cpu", 0).run, sys.executable, "-m", "caffe_on_torch.cli")
    print(
        f"`cot --help`: {statistics.median(timeit.repeat(lambda: run('--help'), number=1)):.2f} s"
    )


@click.command()
@click.option("--reference", envvar="COT_REFERENCE", type=FOLDER, help="[env: COT_REFERENCE]")
@click.option("--opencv4", envvar="COT_OPENCV4", type=FOLDER, help="[env: COT_OPENCV4]")
@click.option("--zoo", envvar="COT_ZOO", type=FOLDER, help="Else generated nets. [env: COT_ZOO]")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--table", "tables", type=click.Choice(TITLES), multiple=True, help="Default: all.")
@click.option("--net", "nets", type=click.Choice(CASES), multiple=True, default=list(CASES))
@click.option("--seconds", default=3.0, help="Time to spend on each figure.")
def main(reference, opencv4, zoo, device, tables, nets, seconds):
    """Time each contestant in turn, each in a new process. Run nothing else meanwhile."""
    on_gpu = device == "cuda"
    reference = None if on_gpu else reference  # it has no GPU code
    printers = {
        "training": partial(models.table, True, nets, zoo, reference, device, seconds),
        "inference": partial(models.table, False, nets, zoo, reference, device, seconds),
        "layers": partial(layers.table, reference, seconds),
        "sources": partial(sources.table, reference, seconds),
        "detectors": partial(detectors.table, zoo, opencv4, seconds),
        "start": start_up,
    }
    if not (zoo and opencv4):
        if "detectors" in tables:
            raise click.UsageError("the detectors need --zoo and --opencv4.")
        del printers["detectors"]
    hardware = torch.cuda.get_device_name() if on_gpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}, float32")
    for table in tables or (("training", "inference") if on_gpu else printers):
        print(f"\n{TITLES[table]}\n", flush=True)
        printers[table]()


main()
