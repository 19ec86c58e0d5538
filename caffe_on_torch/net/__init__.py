"""From a net's definition to a graph of modules, and the ways of running that graph."""

from caffe_on_torch.net.builder import NetBuilder
from caffe_on_torch.net.by_blob import BlobRunner
from caffe_on_torch.net.loading import load, read_weights
from caffe_on_torch.net.net import Net

__all__ = ["BlobRunner", "Net", "NetBuilder", "load", "read_weights"]
