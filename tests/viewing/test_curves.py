"""`cot plot` and `cot train --tensorboard`."""

import csv
import io
import logging
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from caffe_on_torch import Solver
from caffe_on_torch.curves.events import writing_events
from tests.helpers import layer, linear
from tests.project import NET, write_project
from tests.viewing.names import AWKWARD, written

TRAIN = ["train", "-solver", "solver.prototxt"]
OPTIONS = {"max_iter": 6, "display": 1, "snapshot": 2, "test_interval": 2, "test_iter": [1, 2]}
OPTIONS |= {"test_compute_loss": "true", "lr_policy": '"exp"', "gamma": 0.5}
PREFIX = "I0102 19:22:09.995635 23791 solver.cpp:218] "


def log_of(*messages):
    return "".join(f"{PREFIX}{message}\n" for message in messages)


def table(text):
    """{(run, series, iteration): value} from CSV."""
    return {
        (row["run"], tag, int(row["iteration"])): float(value)
        for row in csv.DictReader(io.StringIO(text))
        for tag, value in row.items()
        if value and tag not in ("run", "iteration")
    }


@pytest.fixture
def scalars(run):
    def read(log):
        Path("log").write_bytes(log if isinstance(log, bytes) else log.encode())
        return {key[1:]: value for key, value in table(run("plot", "log").out).items()}

    return read


def events(folder):
    found = EventAccumulator(folder).Reload()
    pairs = [((t, e.step), e.value) for t in found.Tags()["scalars"] for e in found.Scalars(t)]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_caffes_log_and_ours_give_the_same_scalars(caffe, run, scalars):
    text = write_project(**OPTIONS) + NET
    first, resumed = (
        caffe("viewing.train", steady=False, arguments=[*TRAIN[1:], *more], depends_on=text)
        for more in ([], ["-snapshot", "snap_iter_2.solverstate"])
    )
    theirs = scalars(first)
    assert [theirs["lr", i] for i in range(6)] == pytest.approx([0.05 / 2**i for i in range(6)])
    assert [i for tag, i in theirs if tag == "test1/accuracy"] == [0, 2, 4, 6]
    assert theirs["loss", 3] == pytest.approx(0.7 * theirs["train/loss", 3], rel=1e-5)
    assert {"test_loss", "test1_loss", "test/off_the_loss[4]"} <= {tag for tag, _ in theirs}
    assert scalars(run(*TRAIN).err) == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    before = {key: value for key, value in theirs.items() if key[1] < 2}
    assert scalars(first + resumed) == before | scalars(resumed)


def test_tensorboard_gets_the_csvs_scalars_even_from_a_quiet_or_resumed_run(run, scalars):
    awkward = "".join(layer("Reduction", "a", written(name)) for name in AWKWARD)
    write_project(NET + awkward, **OPTIONS)
    expected = scalars(run(*TRAIN, "--tensorboard", "loud").err)
    assert {f"train/{shown}" for shown in AWKWARD.values()} <= {tag for tag, _ in expected}
    assert events("loud") == pytest.approx(expected, rel=1e-6)
    assert run(*TRAIN, "-tensorboard=a/b", "-minloglevel", "2").err == ""
    assert events("a/b") == events("loud")
    write_project(NET + awkward, **OPTIONS | {"max_iter": 4})
    run(*TRAIN, "-tensorboard=a/b", "-snapshot", "snap_iter_2.solverstate")
    assert {i for _, i in events("a/b")} == {0, 1, 2, 3, 4}
    assert "db/data.mdb: cannot be written" in run(*TRAIN, "-tensorboard=db/data.mdb", status=1).err


def test_writing_events_leaves_the_log_as_it_was():
    write_project(display=1)
    source, solver = (
        logging.getLogger("caffe_on_torch.solvers"),
        Solver.from_file("solver.prototxt"),
    )
    with writing_events("events"):
        solver.step(1)
    loss = solver.loss
    solver.step(1)
    assert events("events")["loss", 0] == pytest.approx(loss, rel=1e-5)
    assert ("loss", 1) not in events("events")
    assert (source.level, source.propagate, source.handlers) == (logging.NOTSET, True, [])


CLEAN = log_of(
    "Iteration 0, Testing net (#0)",
    "    Test net output #0: accuracy = 0.25",
    "Iteration 0 (-nan iter/s, 0.1s/10 iters), loss = 2.5",
    "Iteration 0, lr = 1e-05",
    "Iteration 10 (80.5 iter/s, 0.1s/10 iters), loss = 1.125",
)
EXPECTED = {("test/accuracy", 0): 0.25, ("loss", 0): 2.5, ("lr", 0): 1e-5, ("loss", 10): 1.125}


@pytest.mark.parametrize(
    "log",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\n\nloading caf\xe9 = 3\n\0\0\n").encode("latin-1"),
        CLEAN.replace(PREFIX, f"\x1b[0;32m{PREFIX}").replace("\n", "\x1b[m\n"),
        CLEAN.replace(PREFIX, f"progress 5%{PREFIX}"),
        CLEAN.replace(PREFIX, "INFO:caffe_on_torch.solvers.report:"),
        CLEAN.replace(PREFIX, "").replace(" (#0)", ""),
        CLEAN.replace("1e-05", "1e-05, m = 0.9").replace("    Test", "    (0)    Test"),
        log_of("    Test net output #1: lost = 9") + CLEAN,
    ],
    ids=["CRLF", "stray", "colours", "joined", "logging", "bare", "NVCaffe", "tail"],
)
def test_logs_as_people_save_them_read_as_a_clean_one(log, scalars):
    assert scalars(log) == EXPECTED


def test_a_log_cut_anywhere_gives_no_wrong_number(run, scalars):
    resumed = log_of("Resuming from x", "Iteration 20, loss = 1")
    for end in range(CLEAN.index("0.25\n") + 5, len(CLEAN)):
        assert scalars(CLEAN[:end]).items() < EXPECTED.items()
        assert scalars(CLEAN[:end] + resumed).items() - EXPECTED.items() == {(("loss", 20), 1)}
    Path("log").write_text(CLEAN[:-3])
    assert "log:5: left out" in run("plot", "log").err


def test_old_scores_and_numbers_that_are_not_finite(scalars, run):
    spellings = ["nan", "-nan(ind)", "1.#QNAN", "inf", "-1.#INF"]
    losses = [f"Iteration {i}, loss = {text}" for i, text in enumerate(spellings, 1)]
    found = scalars(log_of("Iteration 0, Testing net", "Test score #1: 0.5", *losses))
    np.testing.assert_equal(list(found.values()), [0.5, *[np.nan] * 3, np.inf, -np.inf])
    assert "x: NaN or inf, first at 1" in plotted(run, "log")


def test_resuming_replaces_and_starting_again_adds_a_run(run):
    Path("a").write_text(log_of(*(f"Iteration {i}, loss = 1" for i in (0, 10, 20, 30))))
    Path("b").write_text(log_of("Resuming from x", "Iteration 10, loss = 2"))
    assert table(run("plot", "a,b").out) == {("a,b", "loss", 0): 1, ("a,b", "loss", 10): 2}
    assert {key[0] for key in table(run("plot", "a,a", "b").out)} == {"a,a", "a,a (2)", "b"}


def plotted(run, *arguments):
    run("plot", *arguments, "-o", "plot.svg")
    return [text.text for text in ElementTree.parse("plot.svg").iterfind(".//{*}text")]


def test_names_stay_text_in_plots_and_csv(run):
    outputs = [f"    Train net output #{i}: {name} = 1" for i, name in enumerate(AWKWARD)]
    Path("log").write_text(log_of("Iteration 0, loss = 1", *outputs), encoding="utf-8")
    labelled = [word for name in AWKWARD for word in ("log", f"--label={name}")]
    text = plotted(run, *labelled)
    assert [text.count(shown) for shown in AWKWARD.values()] == [2] * len(AWKWARD)
    run("plot", *labelled, "--output=plot.csv")
    rows = list(csv.reader(Path("plot.csv").read_text(encoding="utf-8").splitlines()))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert [row[0].removeprefix("'") for row in rows[1:]] == list(AWKWARD.values())


def test_a_picture_has_a_panel_for_each_quantity_up_to_a_limit(run):
    write_project(NET + linear("a", "wide", 5), **OPTIONS)
    Path("log").write_text(run(*TRAIN).err)
    titles = {"total loss", "loss", "accuracy", "learning rate"}
    assert titles | {"train", "test", "test1"} <= set(plotted(run, "log"))
    assert "Plotting 12 of 34" in run("plot", "log", "-o", "plot.png").err
    assert titles & set(plotted(run, "log", "--only", "test*/accuracy")) == {"accuracy"}


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["absent"], "absent: cannot be read"),
        (["log", "plot.png"], "plot.png is not a log. To write it, give -o"),
        (["a.csv", "-o", "a.csv"], "a.csv is not a log"),
        (["wide"], "not UTF-16"),
        (["log", "-o", "plot.docx"], "must end in .csv"),
        (["log", "-o", "absent/plot.png"], "cannot be written"),
        (["log", "-only", "acc"], "There are: test/accuracy, loss, lr"),
        (["log", "log", "-label", "a"], "2 logs and 1 labels"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_file(arguments, phrase, run):
    Path("log").write_text(CLEAN)
    Path("wide").write_text(CLEAN, encoding="utf-16")
    assert phrase in run("plot", *arguments, status=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["log", "wide"]
