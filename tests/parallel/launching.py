"""Ways of starting ranks, all on loopback, and a net on which they must agree with one process."""

import os
import socket
import sys
from pathlib import Path

from caffe_on_torch import read_weights
from tests.compare import assert_close
from tests.helpers import COT
from tests.training import NET, our_solver, solver_text

ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "CUDA_VISIBLE_DEVICES": "",
}
# What `cot train -gpu 0,1` calls, without the GPUs.
WORKERS = [sys.executable, "-m", "tests.parallel.launching"]


def torchrun(processes=2, nodes=1):
    """A command for each node."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return [[*command, f"--nnodes={nodes}", f"--node-rank={n}", *meeting] for n in range(nodes)]


def torchrun_cot(**sizes):
    return [[*node, "--no-python", *COT] for node in torchrun(**sizes)]


def smooth_net(batch_size):
    """With shared, frozen and unreached blobs, but no BatchNorm, which sees only its own rank."""
    return NET.replace("BatchNorm", "TanH").replace("batch_size: 4", f"batch_size: {batch_size}")


def write_solver(rule, options, prefix="ranks"):
    Path(f"{prefix}.prototxt").write_text(solver_text(rule, prefix, options, smooth_net(2)))
    return f"{prefix}.prototxt"


def assert_as_one_process(path, rule, ranks=2):
    """The weights in the file are those of 20 steps on the batches of all ranks together."""
    alone = our_solver("cpu", rule, net=smooth_net(2 * ranks))
    alone.step(20)
    alone.net.save("alone.caffemodel")
    assert_close(read_weights(path), read_weights("alone.caffemodel"), 1e-5)


def log_of(process, status=0):
    log = process.communicate(timeout=100)[1]
    assert process.returncode == status, log[-3000:]
    return log


if __name__ == "__main__":
    from caffe_on_torch.cli import main, process

    process.workers_needed = lambda flag: 2
    main.main()
