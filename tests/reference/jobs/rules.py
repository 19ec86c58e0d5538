import glob

import caffe
from jobs import read, text_file
from jobs.nets import weights


def snapshots(solver, stops, restore=None):
    """Train up to each of the iterations `stops`. Gives the weights and the two files at each."""
    solver = caffe.get_solver(text_file(solver))
    if restore:
        solver.restore(restore)
    answers = []
    for stop in stops:
        solver.step(stop - solver.iter)
        solver.snapshot()
        files = {path: read(path) for path in sorted(glob.glob(f"caffe_iter_{stop}.*"))}
        answers.append({"weights": weights(solver.net), "files": files})
    return answers
