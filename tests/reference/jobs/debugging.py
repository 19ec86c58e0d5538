from jobs import PREFETCHING, tool


def log_of(command):
    """The log of a `caffe` command, from where the net is built."""
    status, log = tool("caffe", *command.split())
    assert status == 0, log
    lines = log.rsplit("Network initialization done.", 1)[1].splitlines()
    return "\n".join(line for line in lines if not any(words in line for words in PREFETCHING))
