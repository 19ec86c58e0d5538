"""Comparing our values with Caffe's."""

import numpy as np
import torch


def to_numpy(value):
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def relative_error(ours, theirs):
    """The largest difference, as a share of the largest value. NaN on one side counts as inf."""
    ours, theirs = (to_numpy(value).astype(np.float64) for value in (ours, theirs))
    assert ours.shape == theirs.shape, f"shape {ours.shape}, expected {theirs.shape}"
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0.0
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-30)
    return np.nan_to_num(np.abs(ours[differs] - theirs[differs]).max() / largest, nan=np.inf)


def assert_close(ours, theirs, tolerance=1e-5, what="value"):
    """Arrays, and nested lists and dicts of them, agree to `tolerance` of each largest value."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), what
        for key in theirs:
            assert_close(ours[key], theirs[key], tolerance, f"{what}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), what
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, tolerance, f"{what}[{index}]")
    elif isinstance(theirs, str | bytes | None):
        assert ours == theirs, what
    else:
        error = relative_error(ours, theirs)
        assert error <= tolerance, f"{what} is off by {error:.2g}:\n{ours}\nexpected\n{theirs}"
