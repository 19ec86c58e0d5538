"""The demo: a small Caffe project, written as ordinary files."""

import shlex
from importlib.resources import files
from pathlib import Path

import numpy as np

from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.stores import write_lmdb
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.files import replacing
from caffe_on_torch.solvers import Solver

_FILES = files(__package__) / "demo_files"
_TEXTS = ("solver.prototxt", "train_test.prototxt", "deploy.prototxt", "FASHION-MNIST-LICENSE")


def write(folder: Path) -> None:
    """Fill a new or empty folder. In an earlier demo's, keep what is there, edits included."""
    is_demo = (folder / "FASHION-MNIST-LICENSE").exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_demo and any(folder.iterdir()):
            raise CaffeError(f"{folder} already holds other files. Name a new folder: cot demo DIR")
    except OSError as error:
        raise CaffeError(f"{folder}: cannot be used for the demo: {error.strerror}.") from None
    for name in reversed(_TEXTS):
        if not (folder / name).exists():
            with replacing(folder / name, CaffeError) as scratch:
                scratch.write_bytes((_FILES / name).read_bytes())
    with (_FILES / "fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
        for part in ("train", "test"):
            if not (folder / f"{part}_lmdb").exists():
                items = zip(
                    arrays[f"{part}_images"], arrays[f"{part}_labels"].tolist(), strict=True
                )
                records = (encode_datum(image[None], label) for image, label in items)
                write_lmdb(
                    folder / f"{part}_lmdb", ((b"%08d" % i, r) for i, r in enumerate(records))
                )


def next_steps(folder: Path, solver: Solver) -> str:
    weights = f"{solver.snapshot_prefix}_iter_{solver.iter}.caffemodel"
    halfway = f"{solver.snapshot_prefix}_iter_{min(solver.param.snapshot, solver.iter)}.solverstate"
    accuracy = solver.test_scores.get(0, {}).get("accuracy")
    score = "" if accuracy is None else f" Test accuracy: {accuracy.item():.1%}."
    return f"""
Trained on 2,500 Fashion-MNIST images (Zalando Research, MIT licence).{score}
The files in {folder} are ordinary Caffe files. Try next:

  cd {shlex.quote(str(folder))}
  cot test -model train_test.prototxt -weights {weights} -iterations 5
  cot time -model train_test.prototxt -iterations 10
  cot train -solver solver.prototxt -snapshot {halfway}

and in Python:

  import torch, caffe_on_torch as cot
  net = cot.load("deploy.prototxt", "{weights}")
  print(net(torch.rand(1, 1, 28, 28))["prob"])"""
