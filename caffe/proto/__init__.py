"""Caffe's protocol buffers."""
