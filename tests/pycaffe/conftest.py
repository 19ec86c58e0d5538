import importlib

import pytest
import torch

import caffe as pycaffe
from caffe import _state
from tests.compare import assert_close
from tests.real_caffe import TESTS


@pytest.fixture(autouse=True)
def fresh_pycaffe(monkeypatch, device):
    """Our `caffe`, in the mode of --device, leaving the process's log and allocator alone."""
    monkeypatch.syspath_prepend(TESTS / "reference")
    monkeypatch.setattr(_state, "thread", _state._Thread())
    monkeypatch.setattr(_state, "start", lambda: None)
    # Like the reference, which is built without it.
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    (pycaffe.set_mode_gpu if device.type == "cuda" else pycaffe.set_mode_cpu)()


@pytest.fixture
def scripts():
    """A module of tests/reference/jobs, on our `caffe`."""
    return lambda module: importlib.import_module(f"jobs.{module}")


@pytest.fixture
def assert_same_script(caffe, scripts):
    """Run `module.function` under real pycaffe and under ours, and compare what they return."""

    def check(job, tolerance=1e-5, real=caffe, **arguments):
        expected = real(job, **arguments)
        module, name = job.split(".")
        assert_close(getattr(scripts(module), name)(**arguments), expected, tolerance, job)

    return check
