from jobs import tool


def log_of(command):
    """The log of a `caffe` command, from where the net is built."""
    status, log = tool("caffe", *command.split())
    assert status == 0, log
    return log.rsplit("Network initialization done.", 1)[1]
