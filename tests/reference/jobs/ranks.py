import numpy as np

import caffe
from jobs import text_file


def batches_of_rank(solver, rank, count, iterations):
    """What the data layer gives one of several solvers, which need not be joined for that."""
    caffe.set_solver_count(count)
    caffe.set_solver_rank(rank)
    try:
        net = caffe.get_solver(text_file(solver)).net
        tops = []
        for _ in range(iterations):
            tops.append({name: np.array(top) for name, top in sorted(net.forward().items())})
        del net  # stops the thread that reads ahead
        return tops
    finally:
        caffe.set_solver_count(1)
        caffe.set_solver_rank(0)
