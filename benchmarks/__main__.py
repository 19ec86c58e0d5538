import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import torch

import caffe_on_torch as cot
from benchmarks import contestants
from benchmarks.nets import CASES, write_project

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
TABLES = {
    "training": ("One SGD training step", contestants.time_training),
    "inference": ("Inference at batch 1", contestants.time_inference),
}


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_speed_ups(results):
    for peer in (name for name in ("Caffe", "Plain port") if name in results[0]):
        means = [statistics.geometric_mean(r[peer] / r[c] for r in results) for c in results[0]]
        row(f"Speed-up over {peer}", *(f"{mean:.2f}x" for mean in means))


def write_weights(folder):
    net = cot.load(folder / "deploy.prototxt")
    for layer in net.layers:
        if layer.spec.type == "BatchNorm":  # untrained statistics would overflow the net
            layer.variance_sum.fill_(2)
            layer.total_weight.fill_(1)
    net.save(folder / "weights.caffemodel")


def start_up(bench):
    def once():
        start = time.perf_counter()
        bench.run(sys.executable, "-m", "caffe_on_torch.cli", "--help")
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(9))


@click.command()
@click.option("--zoo", envvar="COT_ZOO", type=FOLDER, required=True, help="[env: COT_ZOO]")
@click.option("--reference", envvar="COT_REFERENCE", type=FOLDER, help="[env: COT_REFERENCE]")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--table", "tables", type=click.Choice(TABLES), multiple=True, default=list(TABLES))
@click.option("--net", "nets", type=click.Choice(CASES), multiple=True, default=list(CASES))
@click.option("--seconds", default=3.0, help="Time to spend on each figure.")
def main(zoo, reference, device, tables, nets, seconds):
    """Time each contestant in turn, each in a new process. Run nothing else meanwhile."""
    on_gpu = device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}, float32")
    for table in tables:
        title, measure = TABLES[table]
        print(f"\n{title}, in milliseconds. Speed-ups are geometric means.\n")
        results = []
        for name in nets:
            batch = CASES[name].gpu_batch if on_gpu else CASES[name].cpu_batch
            with tempfile.TemporaryDirectory() as scratch:
                bench = contestants.Bench(
                    Path(scratch), None if on_gpu else reference, device, seconds
                )
                write_project(bench.folder, zoo, CASES[name], batch)
                (bench.folder / "solver.prototxt").write_text(contestants.SOLVER)
                if table == "inference":
                    write_weights(bench.folder)
                times = measure(bench)
            if not results:
                row("Net", *times)
                row("---", *["---:"] * len(times))
            label = f"{name} ({batch})" if table == "training" else name
            row(label, *(f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}" for ms in times.values()))
            results.append(times)
        print_speed_ups(results)
    print(f"\n`cot --help`: {start_up(contestants.Bench(Path.cwd(), None, device, 0)):.2f} s")


main()
