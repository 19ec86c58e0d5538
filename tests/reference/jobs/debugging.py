from jobs import tool


def log_of(command):
    """The log of a `caffe` command, from where the net is built."""
    status, log = tool("caffe", *command.split())
    assert status == 0, log
    lines = log.rsplit("Network initialization done.", 1)[1].splitlines()
    # Another thread writes this one, whenever it gets there.
    return "\n".join(line for line in lines if "Restarting data prefetching" not in line)
