"""Runs jobs under real Caffe, on its Python 3.6: one folder name in, one exit status out.

Caffe aborts on any error, so each job gets a fork of this process.
"""

import importlib
import os
import sys
import traceback

import numpy as np

importlib.import_module(sys.argv[1])  # caffe or cv2: once, before the forks

sys.dont_write_bytecode = True
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
import packing


def run(folder):
    log = os.open(os.path.join(folder, "log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    request = packing.unpack(np.load(os.path.join(folder, "request.npz")))
    os.chdir(request["cwd"])
    module, name = request["job"].split(".")
    job = getattr(importlib.import_module("jobs." + module), name)
    np.savez(os.path.join(folder, "answer.npz"), **packing.pack(job(**request["arguments"])))


for line in sys.stdin:
    if os.fork() == 0:
        try:
            run(line.rstrip("\n"))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
    print(os.wait()[1], flush=True)
