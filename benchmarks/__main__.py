import platform
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import torch

from benchmarks import (
    detectors,
    layers,
    models,
    nets,
    scaling,
    second_group,
    sources,
    weights,
    whole_run,
)
from benchmarks.contestants import Bench
from benchmarks.projects import Project

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
UNITS = "in ms (and peak MB). Speed-ups are geometric means."
TITLES = {
    "training": f"One SGD training step, {UNITS}",
    "training-2": f"One SGD training step of the second group, {UNITS}",
    "inference": f"Inference at batch 1, {UNITS}",
    "inference-2": f"Inference of the second group, {UNITS}",
    "detectors": f"Detectors with their post-processing, {UNITS}",
    "memory": f"Training at a larger batch, {UNITS}",
    "lenet": "The stock LeNet solver, 10,000 iterations, whole process.",
    "weights": "CaffeNet's weights.",
    "scaling": "Ten times the work.",
    "layers": "One layer, forward and backward, in ms.",
    "sources": "Data sources alone.",
    "start": "Start-up.",
}
NAMES = [*nets.CASES, *second_group.PROJECTS, *detectors.PROJECTS]


@click.command()
@click.option("--reference", envvar="COT_REFERENCE", type=FOLDER, help="[env: COT_REFERENCE]")
@click.option("--opencv4", envvar="COT_OPENCV4", type=FOLDER, help="[env: COT_OPENCV4]")
@click.option("--zoo", envvar="COT_ZOO", type=FOLDER, help="Else generated nets. [env: COT_ZOO]")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--table", "tables", type=click.Choice(TITLES), multiple=True, help="Default: all.")
@click.option("--net", "names", type=click.Choice(NAMES), multiple=True, default=NAMES)
@click.option("--seconds", default=3.0, help="Time to spend on each figure.")
@click.option("--rounds", default=1, help="Turns for each contestant on a net. Its best counts.")
def main(reference, opencv4, zoo, device, tables, names, seconds, rounds):
    """Time each contestant in turn, each in a new process. Run nothing else meanwhile."""
    on_gpu = device == "cuda"
    bench = Bench(Path.cwd(), reference, device, seconds, opencv4)
    if on_gpu:  # they have no GPU code
        bench = replace(bench, reference=None, opencv4=None)

    def of_nets(training, projects):
        chosen = {
            name: x
            for name, x in projects.items()
            if name in names and (x.batch or not training) and (zoo or not x.needs_zoo)
        }
        return chosen and partial(models.table, training, chosen, zoo, bench, rounds)

    larger = Project(partial(nets.write_project, case=nets.CASES["ResNet-50"], batch=16), "16")
    printers = {
        "training": of_nets(True, nets.projects(device)),
        "training-2": of_nets(True, second_group.PROJECTS),
        "inference": of_nets(False, nets.projects(device)),
        "inference-2": of_nets(False, second_group.PROJECTS),
        "detectors": of_nets(False, detectors.PROJECTS),
        "memory": of_nets(True, {"ResNet-50": larger}),
        "lenet": zoo and bench.reference and partial(whole_run.stock_lenet, zoo, bench),
        "weights": partial(weights.table, bench),
        "scaling": partial(scaling.table, bench),
        "layers": partial(layers.table, bench.reference, seconds),
        "sources": partial(sources.table, bench.reference, seconds),
        "start": partial(whole_run.start_up, bench),
    }
    hardware = torch.cuda.get_device_name() if on_gpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}, float32")
    for table in tables or (("training", "inference") if on_gpu else printers):
        print(f"\n{TITLES[table]}\n", flush=True)
        if printers[table]:
            printers[table]()
        else:
            print("Left out: it has none of these nets, or needs --zoo or --reference.")


main()
