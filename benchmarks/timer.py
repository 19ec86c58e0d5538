"""Timing one function, and the process's peak memory. Also runs on real Caffe's Python 3.6."""

import re
import time


def median_ms(run, seconds, wait=lambda: None):
    """The median time of a call, over rounds that take about `seconds` in all, after a warm-up."""

    def time_round(calls):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    for _ in range(4):  # past first-call costs and the capture of a CUDA graph
        estimate = time_round(1)
        if estimate > seconds / 8:
            break
    estimate = time_round(1)
    calls = max(1, int(seconds / 9 / estimate))
    rounds = sorted(time_round(calls) for _ in range(9 if estimate < seconds / 5 else 5))
    return 1000 * rounds[len(rounds) // 2]


def peak_mb():
    """Not from getrusage, whose figure starts at the parent's size."""
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read()).group(1)) / 1024
