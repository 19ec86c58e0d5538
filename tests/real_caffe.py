"""Asking real Caffe, and keeping its answers for machines that do not have it."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.reference import packing

TESTS = Path(__file__).parent
RECORDINGS = TESTS / "recordings"
# Some recordings hold files' bytes, and each processor's BLAS kernels round in their own way.
_KERNELS = {"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_L2_SIZE": "512"}


class CaffeFailed(Exception):
    """Real Caffe aborted or raised. The message is the end of its log."""


class LiveCaffe:
    """Runs the functions in tests/reference/jobs under the `library` installed at `prefix`."""

    def __init__(self, prefix, library="caffe"):
        # One BLAS thread: its pool does not survive the worker's forks, and sums keep their order.
        self.worker = subprocess.Popen(
            [Path(prefix).absolute() / "bin/python", "-I", TESTS / "reference/worker.py", library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"} | _KERNELS,
        )

    def __call__(self, job, **arguments):
        request = {"job": job, "arguments": arguments, "cwd": os.getcwd()}
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "request.npz"), **packing.pack(request))
            print(folder, file=self.worker.stdin, flush=True)
            if int(self.worker.stdout.readline()):
                log = Path(folder, "log").read_text(errors="replace")
                raise CaffeFailed(log.split("*** Check failure")[0][-1500:])
            with np.load(Path(folder, "answer.npz")) as answer:
                return packing.unpack(answer)

    def close(self):
        self.worker.communicate()


def fingerprint(job, arguments):
    digest = hashlib.sha256(job.encode())
    for array in packing.pack(arguments).values():
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:16]


class Recording:
    """The answers for one test module, by test name and by the order of its questions."""

    def __init__(self, path):
        self.path = path
        self.changed = False
        self.entries = {}
        if path.exists():
            with np.load(path) as arrays:
                self.entries = packing.unpack(arrays)

    def put(self, key, entry):
        self.entries[key] = entry
        self.changed = True

    def save(self):
        if self.changed:
            np.savez_compressed(self.path, **packing.pack(dict(sorted(self.entries.items()))))
