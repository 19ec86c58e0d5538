"""Timing us beside real Caffe and a plain PyTorch port. Run `python -m benchmarks`."""
