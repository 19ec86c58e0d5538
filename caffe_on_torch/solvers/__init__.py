"""Training: update rules, rate policies, the loop and its snapshots."""

from caffe_on_torch.solvers.optimizer import SOLVERS, CaffeOptimizer, register_solver
from caffe_on_torch.solvers.rules import SGD, AdaDelta, AdaGrad, Adam, Nesterov, RMSProp
from caffe_on_torch.solvers.solver import Action, Solver

__all__ = [
    "SGD",
    "SOLVERS",
    "Action",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "CaffeOptimizer",
    "Nesterov",
    "RMSProp",
    "Solver",
    "register_solver",
]
