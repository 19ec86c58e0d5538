from describe import describe_schema

from caffe.proto import caffe_pb2
from jobs import read, text_file, tool


def upgrade(kind, text):
    """The text that Caffe writes for a net or a solver, or None if it cannot parse it."""
    status, _ = tool("upgrade_" + kind + "_proto_text", text_file(text), "upgraded")
    return None if status else read("upgraded").decode()


def image_mean(database):
    tool("compute_image_mean", database, "mean_by_caffe")
    return read("mean_by_caffe")


def schema():
    return describe_schema(caffe_pb2.DESCRIPTOR)
