"""The tables of whole nets: a training step, and inference."""

import statistics
import tempfile
from pathlib import Path

import caffe_on_torch as cot
from benchmarks import contestants
from benchmarks.nets import CASES, write_project


def _row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def _write_weights(folder):
    net = cot.load(folder / "deploy.prototxt")
    for layer in net.layers:
        if layer.spec.type == "BatchNorm":  # untrained statistics would overflow the net
            layer.variance_sum.fill_(2)
            layer.total_weight.fill_(1)
    net.save(folder / "weights.caffemodel")


def table(training, names, zoo, reference, device, seconds):
    results = []
    for name in names:
        batch = CASES[name].gpu_batch if device == "cuda" else CASES[name].cpu_batch
        with tempfile.TemporaryDirectory() as scratch:
            bench = contestants.Bench(Path(scratch), reference, device, seconds)
            write_project(bench.folder, zoo, CASES[name], batch)
            if training:
                (bench.folder / "solver.prototxt").write_text(contestants.SOLVER)
                times = contestants.time_training(bench)
            else:
                _write_weights(bench.folder)
                times = contestants.time_inference(bench)
        if not results:
            _row("Net", *times)
            _row("---", *["---:"] * len(times))
        figures = (f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}" for ms in times.values())
        _row(f"{name} ({batch})" if training else name, *figures)
        results.append(times)
    for peer in (name for name in ("Caffe", "Plain port") if name in results[0]):
        means = [statistics.geometric_mean(r[peer] / r[c] for r in results) for c in results[0]]
        _row(f"Speed-up over {peer}", *(f"{mean:.2f}x" for mean in means))
