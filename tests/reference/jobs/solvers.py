import caffe
from jobs import PREFETCHING, read, text_file, tool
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


def command(arguments, depends_on=None):
    """The messages that `caffe` logs. `depends_on` makes a recording expire with its files."""
    status, log = tool("caffe", *arguments)
    if status:
        raise RuntimeError(log)
    messages = [line.split("] ", 1)[1] for line in log.splitlines() if "] " in line]
    chatter = (*PREFETCHING, "Ignoring source layer")  # which it repeats at each test
    return [message for message in messages if not message.startswith(chatter)]
