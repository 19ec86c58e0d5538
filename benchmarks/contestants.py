"""Each way of running a project, as a function from its folder to a time and a peak of memory."""

import os
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
# The rate is tiny so that made-up data cannot drive any net to NaN.
SOLVER = """net: "net.prototxt" base_lr: 1e-5 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005
snapshot_after_train: false solver_mode: CPU
"""


COT = (sys.executable, "-m", "benchmarks.cot_side")
# Each peer gets the better of these. We run with our defaults.
THREADS = {1, len(os.sched_getaffinity(0))}


class Figure(NamedTuple):
    ms: float
    peak_mb: float


@dataclass(frozen=True)
class Bench:
    folder: Path
    reference: Path | None
    device: str
    seconds: float
    opencv4: Path | None = None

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

    def measure(self, *command, **environment):
        return Figure(*map(float, self.run(*command, **environment).stdout.split()))

    def caffe(self, job):
        command = (self.reference / "bin/python", "-I", HERE / "pycaffe_side.py", job, self.seconds)
        return min(self.measure(*command, OPENBLAS_NUM_THREADS=str(n)) for n in THREADS)

    def runtime(self, python, job):
        command = (python, HERE / "runtime_side.py", job, self.seconds)
        return min(self.measure(*command, n) for n in THREADS)

    def onnxruntime(self):
        files = ("--model", "deploy.prototxt", "--weights", "weights.caffemodel")
        self.run(*COT, "export", *files, "--output", "model.onnx")
        return self.runtime(sys.executable, "onnxruntime")

    def plain(self, job):
        if self.device == "cuda":
            return self.torch(job)
        return min(self.torch(job, OMP_NUM_THREADS=str(n)) for n in THREADS)

    def torch(self, job, **environment):
        command = (sys.executable, "-m", "benchmarks.torch_side", job, self.seconds, self.device)
        return self.measure(*command, **environment)

    def pycaffe(self, job):
        """The script that times real Caffe, under our `import caffe`."""
        return self.measure(
            sys.executable, HERE / "pycaffe_side.py", job, self.seconds, self.device
        )

    def cot_train(self, estimate):
        """The median time of an iteration of the real command, from the times in its log."""
        display = max(1, int(self.seconds * 1000 / 9 / estimate))
        rounds = 9 if estimate < self.seconds * 200 else 5
        solver = f"{SOLVER} display: {display} max_iter: {display * (rounds + 3)}"
        (self.folder / "timed.prototxt").write_text(solver)
        gpu = ["-gpu", 0] if self.device == "cuda" else []
        done = self.run(*COT, "train", "-solver", "timed.prototxt", *gpu)
        stamps = re.findall(r"^I\d+ (\S+) .*iter/s", done.stderr, re.MULTILINE)
        times = [datetime.strptime(stamp, "%H:%M:%S.%f") for stamp in stamps[2:]]
        seconds = statistics.median((b - a).total_seconds() for a, b in pairwise(times))
        return Figure(seconds * 1000 / display, float(done.stdout))


def time_training(bench, unable):
    (bench.folder / "solver.prototxt").write_text(SOLVER)
    figures = {"Caffe": bench.caffe("training")} if bench.reference else {}
    if "Plain port" not in unable:
        figures["Plain port"] = bench.plain("plain_training")
    figures["Solver.step"] = bench.torch("library_training")
    figures["import caffe"] = bench.pycaffe("training")
    figures["cot train"] = bench.cot_train(figures["Solver.step"].ms)
    return figures


def time_inference(bench, unable):
    entries = {
        "Caffe": bench.reference and partial(bench.caffe, "inference"),
        "OpenCV 4": bench.opencv4
        and partial(bench.runtime, bench.opencv4 / "bin/python", "opencv"),
        "ONNX Runtime": bench.device == "cpu" and bench.onnxruntime,
        "Plain port": partial(bench.plain, "plain_inference"),
        "load()": partial(bench.torch, "library_inference"),
        "import caffe": partial(bench.pycaffe, "inference"),
        "freeze()": partial(bench.torch, "frozen_inference"),
    }
    return {name: None if name in unable else run() for name, run in entries.items() if run}
