"""Each way of running a project, as a function from its folder to milliseconds."""

import os
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parent
# The rate is tiny so that made-up data cannot drive any net to NaN.
SOLVER = """net: "net.prototxt" base_lr: 1e-5 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005
snapshot_after_train: false solver_mode: CPU
"""


@dataclass(frozen=True)
class Bench:
    folder: Path
    reference: Path | None
    device: str
    seconds: float

    def run(self, *command, **environment):
        # Some machines pin OpenBLAS to old kernels, which would flatter us.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        path = os.pathsep.join(filter(None, [str(HERE.parent), inherited.get("PYTHONPATH")]))
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=inherited | {"PYTHONPATH": path} | environment,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
        return done

    def caffe(self, job):
        """Real Caffe, at the better of one BLAS thread and one for each core."""
        command = (self.reference / "bin/python", "-I", HERE / "pycaffe_side.py", job, self.seconds)
        return min(
            float(self.run(*command, OPENBLAS_NUM_THREADS=str(threads)).stdout)
            for threads in {1, os.cpu_count()}
        )

    def torch(self, job):
        command = (sys.executable, "-m", "benchmarks.torch_side", job, self.seconds, self.device)
        return float(self.run(*command).stdout)

    def pycaffe(self, job):
        """The script that times real Caffe, under our `import caffe`."""
        command = (sys.executable, HERE / "pycaffe_side.py", job, self.seconds, self.device)
        return float(self.run(*command).stdout)

    def cot_train(self, estimate):
        """The median time of an iteration of the real command, from the times in its log."""
        display = max(1, int(self.seconds * 1000 / 9 / estimate))
        rounds = 9 if estimate < self.seconds * 200 else 5
        solver = f"{SOLVER} display: {display} max_iter: {display * (rounds + 3)}"
        (self.folder / "timed.prototxt").write_text(solver)
        gpu = ["-gpu", 0] if self.device == "cuda" else []
        log = self.run(
            sys.executable, "-m", "caffe_on_torch.cli", "train", "-solver", "timed.prototxt", *gpu
        )
        stamps = re.findall(r"^I\d+ (\S+) .*iter/s", log.stderr, re.MULTILINE)
        times = [datetime.strptime(stamp, "%H:%M:%S.%f") for stamp in stamps[2:]]
        return (
            statistics.median((b - a).total_seconds() for a, b in pairwise(times)) * 1000 / display
        )


def time_training(bench):
    times = {"Caffe": bench.caffe("training")} if bench.reference else {}
    times["Plain port"] = bench.torch("plain_training")
    times["Solver.step"] = bench.torch("library_training")
    times["import caffe"] = bench.pycaffe("training")
    times["cot train"] = bench.cot_train(times["Solver.step"])
    return times


def time_inference(bench):
    times = {"Caffe": bench.caffe("inference")} if bench.reference else {}
    times["Plain port"] = bench.torch("plain_inference")
    times["import caffe"] = bench.pycaffe("inference")
    times["load()"] = bench.torch("library_inference")
    times["freeze()"] = bench.torch("frozen_inference")
    return times
