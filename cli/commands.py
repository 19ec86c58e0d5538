"""What each command does: call the library, and log Caffe's lines."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import click
import torch

from caffe_on_torch.curves.events import writing_events
from caffe_on_torch.devices import working_on
from caffe_on_torch.distributed import leaving_at_once_on_failure
from caffe_on_torch.net import Net, NetBuilder, timing
from caffe_on_torch.net.module import Evaluation
from caffe_on_torch.net.passes import arrange_weights
from caffe_on_torch.proto import schema
from caffe_on_torch.proto.text import read_prototxt
from caffe_on_torch.solvers import Action, Solver, scores, snapshots

from . import demo_project, process
from .flags import split
from .progress import progress_bar

log = logging.getLogger("caffe_on_torch.cli")


@leaving_at_once_on_failure()
def train(
    solver: str,
    gpu: str | None,
    snapshot: str | None = None,
    weights: str | None = None,
    level: int | None = None,
    stage: str | None = None,
    sigint_effect: str = "stop",
    sighup_effect: str = "snapshot",
    tensorboard: str | None = None,
    **options: Any,
) -> Solver:
    param = schema.SolverParameter()
    origin = read_prototxt(solver, param)
    # Even without the flag, as in Caffe (caffe.cpp), where the flag's default is 0.
    param.train_state.level = level or 0
    param.train_state.stage.extend(split(stage))
    if snapshot == "latest":
        snapshot = snapshots.latest(snapshots.resolve_prefix(param, solver))
    if snapshot or weights:
        param.weights[:] = [] if snapshot else split(weights)
    trainer = Solver(param, process.own_gpu(gpu), origin, **options)
    if param.random_seed >= 0:  # on a GPU, and when compiled, Dropout draws from torch
        torch.manual_seed(param.random_seed + trainer.team.rank)
    if snapshot:
        trainer.restore(snapshot)

    signals = process.Signals(sigint_effect, sighup_effect)
    log.info("Starting Optimization")
    bar = progress_bar("Training", trainer.iter, param.max_iter, lambda: trainer.loss)
    is_root = trainer.team.is_root
    with (
        writing_events(tensorboard) if tensorboard and is_root else contextlib.nullcontext(),
        bar if is_root else contextlib.nullcontext(lambda _: None) as advance,
    ):

        def poll() -> Action:
            advance(trainer.iter)
            return signals.poll()

        trainer.poll = trainer.harmless_poll = poll
        trainer.solve()
    log.info("Optimization Done.")
    return trainer


def _build(model: str, phase: str, level: int | None, stage: str | None, gpu: str | None) -> Net:
    device = process.first_device(gpu)
    net = NetBuilder(model).build(phase, level or 0, split(stage)).to(device)
    arrange_weights(net.graph, device.type)
    return net


def test(
    model: str,
    weights: str,
    iterations: int,
    gpu: str | None,
    level: int | None,
    stage: str | None,
    **options: Any,
) -> None:
    net = _build(model, "TEST", level, stage, gpu).run_with(**options)
    net.load_weights(*split(weights))
    log.info(f"Running for {iterations} iterations.")
    with progress_bar("Testing", 0, iterations) as advance:

        def report(batch: int, result: Evaluation) -> bool:
            for line in scores.describe(net, result.outputs, weighted=False):
                log.info(f"Batch {batch}, {line}")
            advance(batch + 1)
            return True

        mean = scores.average(net, iterations, report)
    assert mean is not None
    log.info(f"Loss: {mean.loss.item():g}")
    for line in scores.describe(net, mean.outputs):
        log.info(line)


def time(
    model: str,
    iterations: int,
    phase: str | None,
    gpu: str | None,
    level: int | None,
    stage: str | None,
    **options: Any,
) -> None:
    net = _build(model, phase or "TRAIN", level, stage, gpu).run_with(**options)
    timer = timing.LayerTimer(net)
    log.info("Performing Forward")
    log.info(f"Initial loss: {timer.runner.forward().item():g}")
    log.info("Performing Backward")
    timer.runner.backward()
    log.info("*** Benchmark begins ***")
    log.info(f"Testing for {iterations} iterations.")
    total = 0.0
    for iteration in range(iterations):
        total += (spent := timer.run())
        log.info(f"Iteration: {iteration + 1} forward-backward time: {spent:g} ms.")
    log.info("Average time per layer: ")
    for layer in net.layers:
        log.info(f"{layer.spec.name:>10}\tforward: {timer.forward[layer] / iterations:g} ms.")
        log.info(f"{layer.spec.name:>10}\tbackward: {timer.backward[layer] / iterations:g} ms.")
    log.info(f"Average Forward pass: {sum(timer.forward.values()) / iterations:g} ms.")
    log.info(f"Average Backward pass: {sum(timer.backward.values()) / iterations:g} ms.")
    log.info(f"Average Forward-Backward: {total / iterations:g} ms.")
    log.info(f"Total Time: {total:g} ms.")
    del timer
    log.info(
        "Those times are layer by layer, with every blob kept. Training and testing fuse layers:"
    )
    what = "forward and backward" if timing.learns(net) else "forward only, as in testing"
    with working_on(net.device, net.run_options.precision):
        log.info(f"Whole tuned step ({what}): {timing.time_whole(net, iterations):g} ms.")
    log.info("*** Benchmark ends ***")


def device_query(gpu: str | None) -> None:
    if not gpu and not torch.cuda.is_available():
        log.info("There is no GPU that PyTorch can use.")
        kind, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        log.info(f"CPU: {kind}, {threads} threads, PyTorch {torch.__version__}")
        return
    log.info(f"Querying GPUs {gpu or 'all'}")
    for device in process.gpus(gpu or "all"):
        found = torch.cuda.get_device_properties(device)
        for label, value in {
            "Device id": device.index,
            "Major revision number": found.major,
            "Minor revision number": found.minor,
            "Name": found.name,
            "Total global memory": found.total_memory,
            "Total shared memory per block": found.shared_memory_per_block,
            "Warp size": found.warp_size,
            "Number of multiprocessors": found.multi_processor_count,
        }.items():
            log.info(f"{label + ':':<31}{value}")


def demo(folder: Path, gpu: str | None) -> None:
    demo_project.write(folder)
    with contextlib.chdir(folder):
        solver = train("solver.prototxt", gpu)
    click.echo(demo_project.next_steps(folder, solver))
