"""Caffe's messages and files. Nothing in this package imports torch."""
