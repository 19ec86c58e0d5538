import itertools
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import parity
from tests.compare import assert_close
from tests.real_caffe import RECORDINGS, TESTS, LiveCaffe, Recording, fingerprint

pytest.register_assert_rewrite("tests.project")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.pop("PYTHONUNBUFFERED", None)  # so that commands buffer as they do for users


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the parity tests run: cpu or cuda")
    parser.addoption("--record", action="store_true", help="store real Caffe's answers")
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail if COT_REFERENCE, COT_OPENCV4 or COT_ZOO is needed but unset",
    )


def _folder(config, variable, what):
    if not os.environ.get(variable):
        (pytest.fail if config.option.no_skips else pytest.skip)(f"set {variable} to {what}")
    return config.invocation_params.dir / os.environ[variable]


@pytest.fixture(scope="session")
def reference(pytestconfig):
    return _folder(pytestconfig, "COT_REFERENCE", "an installation of real Caffe")


@pytest.fixture(scope="session")
def zoo(pytestconfig):
    return _folder(pytestconfig, "COT_ZOO", "the folder of real nets and models")


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device(pytestconfig.option.device)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Caffe's paths are relative to the working directory, so each test gets its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def live_caffe(reference):
    """Like `caffe`, for answers too large to record or that depend on files that we wrote."""
    live = LiveCaffe(reference)
    yield live
    live.close()


@pytest.fixture(scope="session")
def live_opencv(pytestconfig):
    live = LiveCaffe(_folder(pytestconfig, "COT_OPENCV4", "a venv that has OpenCV 4"), "cv2")
    yield live
    live.close()


@pytest.fixture(scope="module")
def recording(request):
    name = "-".join(Path(request.path).relative_to(TESTS).with_suffix(".npz").parts)
    recording = Recording(RECORDINGS / name)
    yield recording
    recording.save()


@pytest.fixture
def caffe(request, recording):
    """`caffe("module.function", **arguments)`: real Caffe's recorded answer to a job.

    Where Caffe is installed the job also runs, to check that the recording is current. Pass
    `steady=False` for an answer with times in it.
    """
    return _recorded(request, recording, "live_caffe", "COT_REFERENCE")


@pytest.fixture
def opencv(request, recording):
    """Like `caffe`, for the jobs in `opencv`: the second reference, for fork layers only."""
    return _recorded(request, recording, "live_opencv", "COT_OPENCV4")


def _recorded(request, recording, fixture, variable):
    options, numbers = request.config.option, itertools.count()
    is_live = options.record or options.no_skips or os.environ.get(variable)

    def ask(job, steady=True, **arguments):
        key, question = f"{request.node.name}#{next(numbers)}", fingerprint(job, arguments)
        live = request.getfixturevalue(fixture)(job, **arguments) if is_live else None
        if options.record:
            recording.put(key, {"question": question, "answer": live})
        entry = recording.entries.get(key)
        if entry is None or entry["question"] != question:
            pytest.fail("the answer to this is not recorded. Run pytest with --record.")
        if is_live and not steady:
            return live
        if is_live:
            assert_close(entry["answer"], live, 1e-5, "the recording")
        return entry["answer"]

    return ask


@pytest.fixture
def assert_net_matches_caffe(caffe, device):
    """Takes a prototxt and its inputs; see `parity.compare_net`."""
    return partial(parity.compare_net, caffe, device)


@pytest.fixture
def assert_matches_caffe(assert_net_matches_caffe):
    """Takes the body of one layer, and a shape or an array for each bottom."""

    def check(layer, bottoms, tops=1, **options):
        assert_net_matches_caffe(*parity.one_layer(layer, bottoms, tops), **options)

    return check
