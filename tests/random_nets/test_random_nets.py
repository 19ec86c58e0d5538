"""Seeded random graphs against live Caffe. COT_RANDOM_NETS=2000 runs more of them."""

import os

import pytest

from tests import parity
from tests.random_nets.judge import Trial, disagreements, excused
from tests.random_nets.recipes import draw_net


@pytest.mark.parametrize("seed", range(int(os.environ.get("COT_RANDOM_NETS", 100))))
def test_random_net(seed, live_caffe, device, caplog, record_property):
    for attempt in range(3):
        caplog.clear()
        # Only on the CPU do Dropout's masks follow Caffe's random numbers.
        trial = Trial(draw_net(f"{seed}.{attempt}", seeded_dropout=device.type == "cpu"))
        if trial.is_well_conditioned():
            break
        record_property("random net", "redrawn, as float32 cannot settle them")
    print(trial.phase, trial.prototxt, sep="\n")

    expected = trial.caffes(live_caffe)
    answers = {way.__name__: trial.ours(way, device) for way in parity.WAYS}
    for way, answer in answers.items():
        differing = disagreements(answer, expected)
        assert not differing - excused(caplog.text), f"{way} differs from Caffe, unannounced"
        assert not disagreements(answer, answers["run_untuned"]), f"{way} differs from run_untuned"
    verdict = "differ only as the log announces" if differing else "agree with Caffe"
    record_property("random net", verdict)
