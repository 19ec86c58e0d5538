"""Functions that run under real Caffe, in the test's folder. Python 3.6."""

import os
import subprocess
import sys
import tempfile

# Whether and when Caffe logs these depends on its threads.
PREFETCHING = ("Restarting data prefetching", "Waiting for data")


def text_file(text, suffix=".prototxt"):
    handle, path = tempfile.mkstemp(suffix, dir=".")
    with os.fdopen(handle, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return os.path.basename(path)


def read(path):
    with open(path, "rb") as file:
        return file.read()


def tool(name, *arguments):
    """Run one of Caffe's programs. Returns its exit status and its log."""
    command = [os.path.join(os.path.dirname(sys.executable), name), *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    log = process.communicate()[0].decode(errors="replace")
    return process.returncode, log
