"""A solver's scalars as TensorBoard events, taken from its log so that they match `cot plot`'s."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from caffe_on_torch.curves.parser import LogParser
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath, writing

log = logging.getLogger("caffe_on_torch")


class _EventHandler(logging.Handler):
    def __init__(self, file: BinaryIO, records: Any) -> None:
        super().__init__()
        self._file, self._records, self._parser = file, records, LogParser()
        self._messages = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._started = self._failed = False
        self._write(file_version="brain.Event:2")

    def emit(self, record: logging.LogRecord) -> None:
        if log.isEnabledFor(record.levelno):
            log.handle(record)
        for number, line in enumerate(re.split(r"\r\n?|\n", record.getMessage())):
            if scalar := self._parser.feed(line, starts_message=not number):
                step, value = scalar.iteration, {"tag": scalar.series.tag}
                if scalar.resumes or not self._started:
                    # TensorBoard then hides what an earlier run logged from this step on.
                    self._write(step=step, session_log={"status": "START"})
                    self._started = True
                self._write(step=step, summary={"value": [value | {"simple_value": scalar.value}]})

    def _write(self, **fields: Any) -> None:
        if self._failed:
            return
        try:
            event = self._messages.Event(wall_time=time.time(), **fields)
            self._records.write(event.SerializeToString())
            self._file.flush()
        except OSError as error:
            self._failed = True
            log.warning(f"{self._file.name}: {error.strerror}. Training goes on without it.")


@contextmanager
def writing_events(folder: StrPath) -> Iterator[None]:
    """Within the block, what solvers display also goes to a new event file in `folder`."""
    writer = require("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter
    with writing(folder, CaffeError):
        os.makedirs(folder, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        file = Path(folder, name).open("xb")  # noqa: SIM115
    # The handler must see INFO even when the log hides it, so it passes records up by itself.
    source = logging.getLogger("caffe_on_torch.solvers")
    level, propagate, handler = source.level, source.propagate, _EventHandler(file, writer(file))
    source.setLevel(logging.INFO)
    source.addHandler(handler)
    source.propagate = False
    try:
        yield
    finally:
        source.setLevel(level)
        source.removeHandler(handler)
        source.propagate = propagate
        with suppress(OSError):  # the handler has said so
            file.close()
