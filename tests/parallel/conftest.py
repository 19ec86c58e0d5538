import logging
import os
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.parallel.launching import ENVIRONMENT


@pytest.fixture(autouse=True)
def log_level():
    """Any rank but 0 silences the log of its process."""
    log = logging.getLogger("caffe_on_torch")
    before = log.level
    yield
    log.setLevel(before)


@pytest.fixture
def start():
    """Starts a command with its log in a pipe. What is left of it is killed after the test."""
    started = []

    def start(*command):
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(subprocess.Popen(command, env=ENVIRONMENT, **options))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.communicate()
