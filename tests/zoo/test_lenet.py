"""The stock LeNet solver on the whole of Fashion-MNIST, beside real Caffe."""

import gzip
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from caffe_on_torch import Solver
from tests.compare import assert_close
from tests.helpers import cot
from tests.parity import weights_of

# Where Debian's dataset-fashion-mnist puts it.
DATASET = Path("/usr/share/datasets/fashion-mnist")
SOLVER = Path("examples/mnist/lenet_solver.prototxt")


@pytest.fixture
def stock_files(zoo, reference):
    shutil.copytree(
        zoo / "BVLC-caffe" / SOLVER.parent, SOLVER.parent, copy_function=shutil.copyfile
    )
    SOLVER.parent.chmod(0o755)
    for part, stem in (("train", "train"), ("test", "t10k")):
        for kind in ("images-idx3", "labels-idx1"):
            Path(kind).write_bytes(
                gzip.decompress((DATASET / f"{stem}-{kind}-ubyte.gz").read_bytes())
            )
        files = ["images-idx3", "labels-idx1", f"examples/mnist/mnist_{part}_lmdb"]
        subprocess.run(
            [reference / "bin/convert_mnist_data", *files], check=True, capture_output=True
        )


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_seeded_run_starts_from_caffes_bits_and_follows_its_loss(seed, stock_files, live_caffe):
    text = SOLVER.read_text().replace("mode: GPU", "mode: CPU") + f"random_seed: {seed}\n"
    text = text.replace("display: 100", "display: 1").replace("max_iter: 10000", "max_iter: 50")
    SOLVER.write_text(text := text.replace("test_iter: 100", "test_iter: 1"))
    start = live_caffe("solvers.train", solver=text, steps=0)["before"]
    assert_close(weights_of(Solver.from_file(SOLVER).net), start, 0)

    arguments = ["train", "-solver", str(SOLVER)]
    logs = cot(*arguments).stderr, "\n".join(live_caffe("solvers.command", arguments=arguments))
    ours, theirs = ([float(x) for x in re.findall(r", loss = (\S+)", log)] for log in logs)
    drift = [abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]
    print(f"seed {seed}: drift {max(drift[:11]):.1e} to iteration 10, {max(drift):.1e} to 50")
    assert len(drift) == 51
    assert max(drift[:11]) < 1e-3
    assert max(drift) < 0.05
