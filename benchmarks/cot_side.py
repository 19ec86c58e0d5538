"""Runs `cot` with these arguments, and prints its peak memory."""

from caffe_on_torch.cli.main import main

from benchmarks.timer import peak_mb

main()
print(peak_mb())
