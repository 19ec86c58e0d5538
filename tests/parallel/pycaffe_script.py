"""Several processes, as pycaffe's users start them."""

import multiprocessing
import sys

import caffe


def train(path, uid, rank, count):
    caffe.set_solver_count(count)
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)
    solver = caffe.get_solver(path)
    if rank:
        solver.net.params["conv"][0].data[...] = 7  # which also changes its layout
    nccl = caffe.NCCL(solver, uid)
    nccl.bcast()
    assert solver.net.params["conv"][0].data.max() < 7
    solver.add_callback(nccl)
    if solver.param.layer_wise_reduce:
        solver.net.after_backward(nccl)
    solver.step(solver.param.max_iter)
    solver.net.save(f"rank_{rank}.caffemodel")


if __name__ == "__main__":
    uid = caffe.NCCL.new_uid()
    ranks = [multiprocessing.Process(target=train, args=(sys.argv[1], uid, r, 3)) for r in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
