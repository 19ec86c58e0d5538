import logging
import signal

import pytest
from caffe_on_torch.cli.main import main


@pytest.fixture
def run(capsys):
    """`cot` in this process. Returns its stdout and stderr, once its exit status is as given."""
    log = logging.getLogger("caffe_on_torch")
    before = log.level, list(log.handlers)
    signals = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)}

    def run(*arguments, status=0):
        try:
            main([str(argument) for argument in arguments])
            found = 0
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    yield run
    log.setLevel(before[0])
    log.handlers[:] = before[1]
    for number, handler in signals.items():
        signal.signal(number, handler)
