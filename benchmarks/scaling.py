"""Ten times the layers, records or iterations: how time and memory grow."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import h5py
import numpy as np

import caffe_on_torch as cot
from benchmarks.contestants import SOLVER
from benchmarks.generated import Sketch
from caffe_on_torch.data.datum import encode_datum
from caffe_on_torch.data.writers import write_database
from caffe_on_torch.proto.text import write_prototxt

LAYERS, RECORDS, ITERATIONS = 200, 5000, 500
BATCH, IMAGE = 50, (3, 8, 8)


def deep(s, x, layers):
    """Residual blocks of five layers."""
    x = s.conv(x, 8, 1, relu=False)
    for _ in range(layers // 5):
        x = s.add("Eltwise", x, s.conv(x, 8, 3, norm=True))
    return x


def wide(s, x, layers):
    """Branches of two layers, which all read one blob."""
    x = s.conv(x, 8, 1, relu=False)
    return s.add("Concat", *(s.conv(x, 2, 1) for _ in range(layers // 2)))


def write_nets(folder, architecture, layers):
    for name, tops in ("deploy", ["data"]), ("net", ["data", "label"]):
        s = Sketch()
        if name == "deploy":
            s.net.layer.add(type="Input", top=tops, input_param={"shape": [{"dim": [1, *IMAGE]}]})
        else:
            source = {"source": "LMDB", "backend": "LMDB", "batch_size": 2}
            transform = {"crop_size": IMAGE[1], "mirror": True, "scale": 1 / 256}
            s.net.layer.add(type="Data", top=tops, data_param=source, transform_param=transform)
        scores = s.dense(s.average(architecture(s, "data", layers)), 10)
        s.add("Softmax" if name == "deploy" else "SoftmaxWithLoss", scores, *tops[1:])
        write_prototxt(folder / f"{name}.prototxt", s.net)
    (folder / "solver.prototxt").write_text(SOLVER)
    net = cot.load(folder / "deploy.prototxt")
    net.save(folder / "weights.caffemodel")
    net.save(folder / "weights.h5")
    write_data(folder, BATCH)


def write_data(folder, records):
    """The same records in each kind of source, and a prototxt that reads each."""
    images = np.random.default_rng(0).integers(256, size=(records, *IMAGE), dtype=np.uint8)
    options = {}
    for backend in ("LMDB", "LEVELDB"):
        items = ((b"%08d" % i, encode_datum(image, i % 10)) for i, image in enumerate(images))
        write_database(folder / backend, backend, items)
        options[backend] = "Data", f'data_param {{ source: "{backend}" backend: {backend}'
    cv2.imwrite(str(folder / "image.png"), images[0].T)
    (folder / "images.txt").write_text("image.png 1\n" * records)
    options["ImageData"] = "ImageData", 'image_data_param { source: "images.txt" shuffle: true'
    for name, rows in ("HDF5, one file", records), ("HDF5, many files", BATCH):
        paths = [f"{rows}_{start}.h5" for start in range(0, records, rows)]
        for index, path in enumerate(paths):
            with h5py.File(folder / path, "w") as file:
                file["data"], file["label"] = images[index * rows :][:rows], np.ones(rows)
        (folder / f"{rows}.txt").write_text("\n".join(paths))
        options[name] = "HDF5Data", f'hdf5_data_param {{ source: "{rows}.txt" shuffle: true'
    for name, (kind, start) in options.items():
        layer = f'type: "{kind}" top: "data" top: "label" {start} batch_size: {BATCH} }}'
        (folder / f"{name}.source").write_text(f"layer {{ {layer} }}")


def _run(bench, write, *job):
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        command = (sys.executable, "-m", "benchmarks.scaling_side", *job)
        return json.loads(replace(bench, folder=Path(scratch)).run(*command).stdout)


def _print(title, small, large):
    for work, figure in small.items():
        cells = f"{figure:.1f} | {large[work]:.1f} | {large[work] / figure:.2f}"
        print(f"| {title} | {work} | {cells} |", flush=True)


def table(bench):
    print("| N | Work | N | 10 N | Ratio |\n|---|---|---:|---:|---:|")
    for shape in deep, wide:
        for side in "library", "pycaffe":
            results = [
                _run(bench, lambda folder, s=shape, n=n: write_nets(folder, s, n), side)
                for n in (LAYERS, 10 * LAYERS)
            ]
            _print(f"{LAYERS} layers, {shape.__name__}", *results)
    results = [
        _run(bench, lambda folder, n=n: write_data(folder, n), "records", n // BATCH)
        for n in (RECORDS, 10 * RECORDS)
    ]
    _print(f"{RECORDS} records", *results)
    for side in "library", "pycaffe":
        results = _run(
            bench, lambda folder: write_nets(folder, deep, 10), "steps", side, ITERATIONS
        )
        _print(f"{ITERATIONS} iterations", *results)
