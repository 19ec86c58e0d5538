from jobs import read, text_file, tool


def in_part(text):
    """The upgraded text of a V0 net that Caffe reports a problem with, but goes on to run."""
    status, _ = tool("upgrade_net_proto_text", text_file(text), "upgraded")
    assert status == 1
    return read("upgraded").decode()


def texts(paths):
    """The upgraded text of each net file."""
    answers = []
    for path in paths:
        status, log = tool("upgrade_net_proto_text", path, "upgraded")
        answers.append(log if status else read("upgraded").decode())
    return answers
