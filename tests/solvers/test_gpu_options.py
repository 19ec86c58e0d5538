"""NCCL, the precisions and the compiler on a GPU. One GPU is enough."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from caffe_on_torch import Solver, distributed, read_weights
from caffe_on_torch.data.shards import Shard
from caffe_on_torch.solvers import parallel
from tests.compare import assert_close
from tests.helpers import build, conv, cot, data_layer, images, layer, linear, make_lmdb
from tests.parallel.launching import torchrun_cot
from tests.parity import input_layer, weights_of
from tests.project import write_project


def trained(device, **options):
    solver = Solver.from_file("solver.prototxt", device, **options)
    solver.step(12)
    return solver


def was_replayed(solver):
    return solver._update._gradients._captured is not None


@pytest.fixture
def group(gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(parallel, "BUCKET_BYTES", 64)
    yield distributed.join(Shard(0, 1), str(Path("ranks").absolute()))
    dist.destroy_process_group()


@pytest.mark.parametrize("overlap", [True, False])
def test_nccl_with_one_rank_changes_nothing(overlap, gpu, group):
    write_project(iter_size=2, clip_gradients=1, layer_wise_reduce=str(overlap).lower())
    joined, alone = trained(gpu, team=group), trained("cpu", team=distributed.Team())
    assert dist.get_backend(group._groups["cuda"]) == "nccl"
    assert was_replayed(joined) != overlap
    assert_close(weights_of(joined.net), weights_of(alone.net), 1e-4)


def test_torchrun_takes_a_gpu_for_its_rank(gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    write_project(max_iter=12, solver_mode="GPU", test_iter=1, test_interval=5)
    command = [*torchrun_cot(processes=1)[0], "train", "-solver", "solver.prototxt"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "GPU 0: " in done.stderr, done.stderr[-3000:]
    trained("cpu").net.save("cpu.caffemodel")
    assert_close(read_weights("snap_iter_12.caffemodel"), read_weights("cpu.caffemodel"), 1e-4)


@pytest.mark.parametrize("kind", [conv, linear])
def test_each_precision_keeps_its_number_of_digits(kind, gpu):
    if torch.cuda.get_device_capability(gpu) < (8, 0):
        pytest.skip("needs a GPU with TF32")
    net = build(input_layer({"x": (64, 64, 16, 16)}) + kind("x", "y", 128), seed=1).to(gpu)
    x = torch.randn(64, 64, 16, 16, device=gpu)
    tops = [net.run_with(precision)(x)["y"] for precision in ("tf32", "bf16", "fp32")]
    exact = net.double()(x)["y"]
    tf32, bf16, fp32 = (((y - exact).norm() / exact.norm()).item() for y in tops)
    assert fp32 < 1e-5 < tf32 < 1e-3 < bf16 < 1e-2
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("precision", "compile", "tolerance"),
    [("tf32", False, 1e-2), ("bf16", False, 5e-2), ("fp32", True, 1e-4), ("bf16", True, 5e-2)],
)
def test_options_are_replayed_and_follow_the_cpu(precision, compile, tolerance, gpu):
    write_project(base_lr=0.01, test_iter=3, test_interval=10)
    solver = trained(gpu, precision=precision, compile=compile)
    assert was_replayed(solver)
    assert_close(weights_of(solver.net), weights_of(trained("cpu").net), tolerance)


def test_compiled_and_replayed_dropout_draws_a_new_mask(gpu):
    make_lmdb("db", images(1))
    dropping = data_layer(batch_size=1) + layer("Dropout", "data", "data")
    write_project(dropping + linear("data", "y", 1, "loss_weight: 1"), base_lr=0)
    solver, losses = trained(gpu, compile=True), set()
    for _ in range(10):
        solver.step()
        losses.add(solver.loss)
    assert was_replayed(solver) and len(losses) == 10


def test_the_commands_take_the_options(gpu):
    write_project(max_iter=6)
    model = ["-model", "net.prototxt", "-iterations", "3"]
    for command in (
        ["train", "-solver", "solver.prototxt", "-compile"],
        ["test", *model, "-weights", "snap_iter_6.caffemodel"],
        ["time", *model],
    ):
        done = cot(*command, "-gpu", "0", "-precision", "tf32")
        assert done.returncode == 0, done.stderr[-3000:]
