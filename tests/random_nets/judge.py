"""Running a random net in Caffe and here, and holding each disagreement against the log."""

import numpy as np
import torch

from tests import parity
from tests.compare import to_numpy
from tests.helpers import build

TOLERANCE = 1e-4
FORWARD = {"loss", "outputs", "weights"}
BACKWARD = {"input_diffs", "weight_diffs"}
# Words of each announcement, and the results that it excuses.
EXCUSES = {
    "Here it stays intact": FORWARD | BACKWARD,
    "Here it counts once": {"loss"} | BACKWARD,
    "Here it is the true gradient": BACKWARD,
    "Here it accumulates": {"weight_diffs"},
    "Here there is none": {"weight_diffs"},
}


def _arrays(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [array for item in items for array in _arrays(item)]
    return [to_numpy(value).astype(np.float64)]


def disagreements(ours, theirs, tolerance=TOLERANCE):
    """The kinds of result that differ by more than `tolerance` of an array's largest value.

    Terms of about 1 often cancel, as in the gradient of a bias before a BatchNorm. What is left
    is rounding, so no array's scale is taken to be below a tenth of 1, or of its kind's largest.
    """
    found = set()
    for kind in ours.keys() & theirs.keys():
        pairs = list(zip(_arrays(ours[kind]), _arrays(theirs[kind]), strict=True))
        scales = [abs(mine[np.isfinite(mine)]).max(initial=0) for mine, _ in pairs]
        floor = 0.1 * max([1, *scales])
        for (mine, expected), scale in zip(pairs, scales, strict=True):
            limit = tolerance * max(floor, scale)
            if mine.shape != expected.shape or not np.allclose(mine, expected, 0, limit, True):
                found.add(kind)
    return found


class Trial:
    def __init__(self, sketch):
        self.prototxt = "force_backward: true\n" * sketch.forced + sketch.prototxt
        self.phase = "TEST" if sketch.forced and sketch.chance(0.4) else "TRAIN"
        self.forced = sketch.forced
        self.options = {
            "inputs": parity.as_arrays(sketch.inputs),
            "backward": "seeded" if sketch.forced else "loss",
            "repeats": sketch.one_of(1, 2),
        }

    def ours(self, way, to):
        net = parity.seed_weights(build(self.prototxt, self.phase, seed=3)).to(to)
        answer = way(net, **self.options)
        if not self.forced:
            del answer["input_diffs"]  # not asked for, so Caffe's are leftovers
        return answer

    def is_well_conditioned(self):
        """Whether float32 can settle the answer, which rounding near a tie or a pole prevents."""
        single, double = (
            self.ours(parity.run_untuned, to) for to in (torch.float32, torch.float64)
        )
        return not disagreements(single, double, TOLERANCE / 10)

    def caffes(self, caffe):
        return caffe(
            "nets.passes", prototxt=self.prototxt, phase=self.phase, seed=3, **self.options
        )


def excused(log):
    return set().union(*(kinds for words, kinds in EXCUSES.items() if words in log))
