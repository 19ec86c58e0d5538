"""Runs under torchrun. Each rank saves what it saw, for test_scripts.py to judge."""

import datetime
import time
from pathlib import Path

import torch

import caffe
from caffe_on_torch import Action, CaffeError, Solver, distributed
from caffe_on_torch.solvers import parallel
from tests.parity import weights_of

parallel.BUCKET_BYTES = 64
team = distributed.find_team()
seen = {}

for path in sorted(Path().glob("same_*.prototxt")):
    solver = Solver.from_file(path)
    solver.solve()
    assert Path(f"{path.stem}_iter_20.solverstate").exists()
    seen[path.stem] = weights_of(solver.net)

for name in ("same_SGD_true", "same_SGD_false"):
    solver, events = Solver.from_file(f"{name}.prototxt"), []
    solver.net.conv.weight.register_hook(lambda _, events=events: events.append("first layer"))

    def start_sum(tensor, events=events, solver=solver):
        events.append("sent")
        return distributed.Group.start_sum(solver.team, tensor)

    solver.team.start_sum = start_sum
    solver.step()
    seen[f"events_{name}"] = events

for path in sorted(Path().glob("data_*.prototxt")):
    net = Solver.from_file(path).net
    seen[path.stem] = torch.stack([net()["label"].reshape(2, -1)[:, 0] for _ in range(6)])

solver = Solver.from_file("tested.prototxt")
if team.is_root:
    solver.restore("same_SGD_true_iter_20.solverstate")
solver.step(2)
seen["restored"] = solver.iter, weights_of(solver.net)

# A test that outlasts the time allowed for other messages, and is then told to stop.
solver = Solver.from_file("tested.prototxt")
solver.step(0)
limit = datetime.timedelta(seconds=1)
solver.team._groups["cpu"] = torch.distributed.new_group(backend="gloo", timeout=limit)
solver.poll = lambda: time.sleep(2) or Action.STOP
solver.step(5)
seen["stopped_at"] = solver.iter

try:
    Solver.from_file("tested.prototxt" if team.is_root else "same_Adam_true.prototxt").step()
except CaffeError as error:
    seen["unlike"] = str(error)

solver = caffe.get_solver("same_SGD_true.prototxt")
solver.step(20)
solver.net.save(f"pycaffe_{caffe.solver_rank()}_of_{caffe.solver_count()}.caffemodel")

torch.save(seen, f"seen_{team.rank}.pt")
