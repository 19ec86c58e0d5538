"""Scripts that use threads and processes."""

import os
import subprocess
import sys
from pathlib import Path

from tests.helpers import conv, layer
from tests.parity import input_layer


def run(script, prototxt):
    Path("net.prototxt").write_text(prototxt)
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_forked_worker_can_use_the_net():
    script = """if True:
        import multiprocessing, caffe
        net = caffe.Net("net.prototxt", caffe.TEST)
        def total(value):
            net.blobs["x"].data[...] = value
            return float(net.forward()["y"].max())
        expected = total(1)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert abs(pool.apply_async(total, [1]).get(60) - expected) < 1e-4
    """
    run(script, input_layer({"x": (8, 16, 32, 32)}) + conv("x", "y", 16))


def test_threads_take_turns_in_a_python_layer():
    script = """if True:
        import time, torch, caffe, caffe_on_torch
        from concurrent.futures import ThreadPoolExecutor
        class Slow(caffe.Layer):
            def reshape(self, bottom, top):
                top[0].reshape(1)
            def forward(self, bottom, top):
                time.sleep(0.002)
                top[0].data[...] = bottom[0].data
        net = caffe_on_torch.load("net.prototxt").freeze()
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda i: net(torch.tensor([i]))["y"].item(), range(40))
        assert list(results) == list(range(40))
    """
    python = 'python_param { module: "__main__" layer: "Slow" }'
    run(script, input_layer({"x": (1,)}) + layer("Python", "x", "y", python))
