"""Feeds damaged inputs to our parsers: python -m tools.fuzz [--seconds N] [PARSER ...]

A finding is any error but CaffeError, a crash, a hang, or running out of the memory allowed.
The first input of each kind is kept in the folder that --findings names.
"""

import argparse
import gc
import itertools
import logging
import mmap
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import chdir
from pathlib import Path

from caffe_on_torch import CaffeError
from tests.damage.parsers import INPUT, PARSERS, damaged

MEMORY = 2**30  # on top of what the imports take
HANG_SECONDS = 3  # of CPU time, so that a busy machine does not count


def keep(findings, name):
    path = findings / name
    if not path.exists():
        path.write_bytes(Path(INPUT).read_bytes())
        print(f"found {path}", flush=True)


def feed(name, samples, parse, source, deadline, findings, count):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    logging.disable()
    gc.freeze()  # among torch's many objects, garbage would wait too long for a collection
    gc.collect()
    while time.monotonic() < deadline:
        Path(INPUT).write_bytes(damaged(samples, source))
        count[0] += 1
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            parse()
        except CaffeError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
            keep(findings, f"{name}-{type(error).__name__}-{last.name}")


def fuzz(name, seconds, seed, findings):
    samples, parse = PARSERS[name]()
    count = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with the children
    start, cpu = time.monotonic(), 0.0
    for restart in itertools.count():
        if (child := os.fork()) == 0:
            source = random.Random(f"{seed} {restart}")
            feed(name, samples, parse, source, start + seconds, findings, count)
            os._exit(0)
        _, status, usage = os.wait4(child, 0)
        cpu += usage.ru_utime + usage.ru_stime
        if not (code := os.waitstatus_to_exitcode(status)):
            break
        keep(findings, f"{name}-hang" if code == -signal.SIGPROF else f"{name}-exit{code}")
    wall = time.monotonic() - start
    print(f"{name}: {count[0]} inputs, {wall:.0f} s, {cpu:.0f} s of CPU", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", help=", ".join(PARSERS))
    parser.add_argument("--seconds", type=float, default=600, help="for each parser")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--findings", type=Path, default=Path("build/findings"))
    options = parser.parse_args()
    findings = options.findings.absolute()
    findings.mkdir(parents=True, exist_ok=True)
    for name in options.parsers or PARSERS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            fuzz(name, options.seconds, options.seed, findings)
    sys.exit(any(findings.iterdir()))


if __name__ == "__main__":
    main()
