"""Saying what is in a Caffe file, and where a net departs from another runtime's results.

Reports are dicts that JSON can hold, with None for what cannot be known. docs/inspect.md lists
their keys. Only nets, solvers and side files need torch.
"""

from caffe_on_torch.inspection.kinds import Report, inspect

__all__ = ["Report", "inspect"]
