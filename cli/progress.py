"""A progress bar under the log, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caffe_on_torch.glog import ignoring_write_errors

_SECONDS_BETWEEN_DRAWS = 0.2


@contextmanager
def progress_bar(
    label: str,
    done: int,
    total: int,
    loss: Callable[[], float | None] = lambda: None,
    unit: str = "iter",
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of units done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True, soft_wrap=True, highlight=False),
        auto_refresh=False,  # a drawing thread would compete with training
        transient=True,
        expand=True,
    )
    task = bar.add_task(label, total=total, completed=done, status="")
    drawn = 0.0

    def advance(done: int) -> None:
        nonlocal drawn
        if time.monotonic() - drawn > _SECONDS_BETWEEN_DRAWS:
            drawn = time.monotonic()
            value, speed = loss(), bar.tasks[0].speed
            status = [f"loss {value:.4g}"] if value is not None else []
            status += [f"{speed:.1f} {unit}/s"] if speed else []
            with ignoring_write_errors():
                bar.update(task, completed=done, status="  ".join(status), refresh=True)

    bar.start()
    try:
        yield advance
    finally:
        with ignoring_write_errors():
            bar.stop()
