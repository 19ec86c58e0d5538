import caffe

from jobs import read, text_file, tool
from jobs.nets import weights


def train(solver, steps, restore=None, snapshot=None):
    """Weights before and after some steps. `snapshot` lists the files to hand back."""
    solver = caffe.get_solver(text_file(solver))
    if restore:
        solver.restore(restore)
    answer = {"before": weights(solver.net)}
    solver.step(steps)
    answer["after"] = weights(solver.net)
    if snapshot:
        solver.snapshot()
        answer["files"] = {path: read(path) for path in snapshot}
    return answer


def command(arguments):
    """The messages that `caffe` logs, without their prefixes."""
    status, log = tool("caffe", *arguments)
    if status:
        raise RuntimeError(log)
    return [line.split("] ", 1)[1] for line in log.splitlines() if "] " in line]
