"""What real pycaffe cannot judge: master's additions, errors, imports, the log and pictures."""

import os
import subprocess
import sys
import threading
import types
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from google.protobuf import text_format

import caffe as pycaffe
from caffe import _state, coord_map, draw, io
from caffe import layers as L
from caffe.proto import caffe_pb2
from tests.compare import assert_close
from tests.helpers import conv, layer, refused
from tests.project import NET, write_project


@pytest.fixture
def net(scripts):
    return scripts("net_scripts").make(scripts("net_scripts").deploy())


def test_every_public_name_of_pycaffe_exists(caffe, scripts, net):
    (theirs, their_types), (ours, our_types) = (
        caffe("net_scripts.public_names"),
        scripts("net_scripts").public_names(),
    )
    of_instances = {"Net": dir(net), "Layer": dir(net.layers[0])}
    write_project()
    of_instances["Solver"] = dir(pycaffe.get_solver("solver.prototxt"))
    of_instances["Classifier"] = of_instances["Detector"] = dir(net)
    missing = {
        (owner, name)
        for owner, names in theirs.items()
        for name in set(names) - {*ours[owner], *of_instances.get(owner, ())}
    }
    # The last two are what that module happens to import.
    missing -= {("io", name) for name in ("resize", "zoom") if callable(getattr(io, name))}
    assert missing == {("coord_map", "L"), ("coord_map", "division")}
    assert set(their_types) <= set(our_types)


def run(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if "GLOG" not in name}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=inherited | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_messages_specs_and_io_do_not_import_torch():
    run(
        "import sys, caffe, caffe.draw, caffe.coord_map\n"
        "from caffe.proto.caffe_pb2 import *\n"
        "assert NetParameter.FromString(caffe.layers.ReLU().to_proto().SerializeToString()).layer\n"
        "caffe.io.Transformer({})\n"
        "assert not {'torch', 'skimage', 'pydot'} & set(sys.modules)"
    )


def test_the_log_is_glogs_and_obeys_its_level():
    write_project()
    log = run(
        "import sys, caffe\n"
        "caffe.log('hidden')\n"
        "caffe.init_log()\n"
        "caffe.get_solver('solver.prototxt').step(1)\n"
        "caffe.log('shown')\n"
        "caffe.init_log(0, False)\n"
        "caffe.log('hidden')\n"
        "assert 'torch._dynamo' not in sys.modules",
        GLOG_minloglevel="2",
    )
    assert "] Creating Layer conv" in log
    assert "hidden" not in log
    assert log.splitlines()[-1].startswith("I")
    assert log.endswith("<string>:5] shown\n")


def test_gpu_mode_without_a_gpu_runs_on_the_cpu_and_says_so(monkeypatch, caplog, net):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pycaffe.set_device(3)
    pycaffe.set_mode_gpu()
    assert "no GPU" in caplog.text
    assert_close(net.forward()["prob"].sum(1), np.ones(2))


def test_the_mode_may_change_after_a_net_is_built(gpu, scripts):
    module = scripts("net_scripts")
    pycaffe.set_mode_cpu()
    net, sharer = (module.make(module.deploy(), seed) for seed in (1, 2))
    sharer.share_with(net)
    expected = net.forward(data=module.DATA)["prob"].copy()
    pycaffe.set_mode_gpu()
    assert_close(sharer.forward(data=module.DATA)["prob"], expected)
    assert net._net.device.type == "cuda"
    net.params["score"][0].data[...] = sharer.params["score"][1].data[...] = 0
    assert_close(sharer.forward()["prob"], np.full((2, 3), 1 / 3))
    with refused("no GPU 99"):
        pycaffe.set_device(99)


def test_each_thread_has_its_own_mode():
    pycaffe.set_solver_rank(2)
    seen = []
    other = threading.Thread(target=lambda: seen.append((pycaffe.solver_rank(), _state.device())))
    other.start()
    other.join()
    assert seen == [(0, torch.device("cpu"))]


def test_apply_update_lr_and_base_lr_follow_masters_rules():
    write_project(lr_policy='"step"', stepsize=2, gamma=0.5, clip_gradients=0.5)
    stepped, by_hand = (pycaffe.SGDSolver("solver.prototxt") for _ in range(2))
    for iteration in range(4):
        stepped.param.base_lr = by_hand.param.base_lr = 0.01 * (iteration + 1)
        assert by_hand.lr == pytest.approx(0.01 * (iteration + 1) * 0.5 ** (iteration // 2))
        stepped.step(1)
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert by_hand.iter == 4
    for name, blobs in stepped.net.params.items():
        assert_close([x.data for x in by_hand.net.params[name]], [x.data for x in blobs])


@pytest.mark.parametrize(
    ("misuse", "phrase"),
    [
        (lambda net: net.forward(end="scor"), "Did you mean 'score'"),
        (lambda net: net.forward(image=np.ones(2)), "['data']"),
        (lambda net: net.forward(data=np.ones((1, 3, 8, 7))), "batch sizes differ"),
        (lambda net: net.forward(data=np.ones((2, 3, 9, 7))), "net.blobs['data'].reshape"),
        (lambda net: net.backward(score=np.ones((2, 3))), "['prob']"),
        (lambda net: net.forward_all(), "give arrays by name"),
        (lambda net: net.blobs["data"].reshape(2.5, 3), "whole numbers"),
        (lambda net: net.copy_from("absent.caffemodel"), "cannot be read"),
        (lambda net: net.set_input_arrays(np.ones(2), np.ones(2)), "MemoryData"),
        (lambda net: pycaffe.Net(net._net.source, "weights.caffemodel"), "give the phase"),
        (lambda net: pycaffe.Net(net._net.source, 2), "TRAIN or TEST"),
        (lambda net: pycaffe.get_solver(net._net.source), "layer"),
        (lambda _: L.Convolution(kernel_sise=3).to_proto(), "Did you mean 'kernel_size'"),
        (lambda _: L.Convolution(num_output="many").to_proto(), "num_output cannot be 'many'"),
        (lambda _: L.ReLU("data"), "not a top"),
        (lambda _: io.array_to_datum(np.ones((2, 2))), "channels x height x width"),
        (lambda _: io.datum_to_array(caffe_pb2.Datum(encoded=True)), "encoded"),
        (lambda _: io.oversample([np.ones((4, 4, 3))], (5, 4)), "does not fit"),
        (lambda _: io.Transformer({"data": (1, 3, 2, 2)}).set_raw_scale("x", 1), "['data']"),
        (lambda _: io.Transformer({"x": (1, 3, 2, 2)}).set_mean("x", np.ones(2)), "each channel"),
        (lambda _: io.Transformer({"x": (1, 3, 2, 2)}).set_transpose("x", (1, 0)), "3 axes"),
        (lambda _: io.Transformer({"x": (1, 3, 2, 2)}).set_channel_swap("x", [0]), "3 channels"),
    ],
)
def test_a_failure_is_an_exception_and_the_net_still_runs(net, misuse, phrase):
    expected = net.forward(data=np.ones((2, 3, 8, 7)))["prob"].copy()
    with refused(phrase):
        misuse(net)
    assert_close(net.forward()["prob"], expected, 0)


def test_a_net_survives_an_input_that_does_not_fit(net):
    net.blobs["data"].reshape(1, 5, 8, 7)
    for method in (net.reshape, net.forward):
        with refused("layer 'conv'"):
            method()
    net.blobs["data"].reshape(4 / 4, np.int64(3), 8, 7)
    assert net.forward()["prob"].shape == (1, 3)
    with pytest.raises(RuntimeError, match=r"absent\.prototxt"):
        pycaffe.Net("absent.prototxt", pycaffe.TEST)
    with pytest.raises(AttributeError):
        net.blobs["data"].data = 0


def test_a_view_stays_valid_after_its_blob_grows(net):
    view = net.blobs["data"].data
    view[...] = 7
    net.blobs["data"].reshape(9, 3, 8, 7)
    assert not net.blobs["data"].data.any()
    assert (view == 7).all()


def test_forward_all_gives_a_scalar_output_for_each_batch():
    n = pycaffe.NetSpec()
    n.x = L.Input(shape={"dim": (2, 1)})
    n.total = L.Reduction(n.x)
    Path("net.prototxt").write_text(str(n.to_proto()))
    totals = pycaffe.Net("net.prototxt", pycaffe.TEST).forward_all(x=np.arange(5)[:, None])
    assert totals["total"].tolist() == [1, 5, 4]


def test_preprocess_leaves_its_argument_alone_and_resizes_the_mean():
    transformer = io.Transformer({"x": (1, 1, 2, 2)})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_raw_scale("x", 10)
    transformer.set_mean("x", np.full((5, 5), 3))
    image = np.ones((2, 2, 1), np.float32)
    assert_close(transformer.preprocess("x", image), np.full((1, 2, 2), 7))
    assert_close(transformer.deprocess("x", np.full((1, 1, 2, 2), 7.0)), np.ones((2, 2)))
    assert (image == 1).all()


def test_selective_search_feeds_detect_windows(scripts, net, monkeypatch):
    net.save("weights")
    detector = pycaffe.Detector(net._net.source, "weights")
    name, windows = scripts("utility_scripts").save_image(3), [(1, 2, 9, 9)]
    with refused("give windows to detect_windows"):
        detector.detect_selective_search([name])
    search = types.SimpleNamespace(get_windows=lambda paths, cmd: [windows] * len(paths))
    monkeypatch.setitem(sys.modules, "selective_search_ijcv_with_python", search)
    (found,) = detector.detect_selective_search([name])
    assert_close(found["prediction"], detector.detect_windows([(name, windows)])[0]["prediction"])


def test_a_very_deep_net_spec_is_written():
    top = L.Input()
    for _ in range(3000):
        top = L.ReLU(top)
    assert top.to_proto().layer[-1].name == "ReLU3000"


def test_tops_that_do_not_line_up_cannot_be_cropped():
    data = L.Input()
    with pytest.raises(AssertionError, match="scale"):
        coord_map.crop(L.Pooling(data, kernel_size=2, stride=2), data)
    with pytest.raises(AssertionError, match="negative"):
        coord_map.crop(L.Convolution(data, kernel_size=3), data)
    with pytest.raises(RuntimeError, match="no common ancestor"):
        coord_map.crop(L.InnerProduct(data), data)
    with pytest.raises(coord_map.UndefinedMapException):
        coord_map.coord_map(data.fn)
    with pytest.raises(coord_map.AxisMismatchException):
        coord_map.compose((1, 1, 0), (2, 1, 0))


def drawn_text(net, **options):
    picture = ElementTree.fromstring(draw.draw_net(net, "TB", "svg", **options))
    return [text.text for text in picture.iterfind(".//{*}text")]


def test_a_picture_shows_the_layers_of_a_phase():
    net = text_format.Parse(NET, caffe_pb2.NetParameter())
    assert {"(Accuracy)", "(AVE Pooling)", "kernel size: 3", "tiny"} <= set(drawn_text(net))
    training = drawn_text(net, phase=pycaffe.TRAIN, display_lrm=True)
    assert (training.count("(Data)"), training.count("(Accuracy)")) == (1, 0)
    assert "lr mult: 1, 2" in training
    assert len(draw.get_pydot_graph(net, "LR", phase=pycaffe.TRAIN).get_edges()) == 23
    draw.draw_net_to_file(net, "net.png")
    assert Path("net.png").read_bytes().startswith(b"\x89PNG")
    with refused("cannot draw 'docx'"):
        draw.draw_net_to_file(net, "net.docx")


@pytest.mark.parametrize(
    "name", ['a" -> "b', "<b>x</b>", "a:b|{c}", "back\\N\\", "&amp;", "node", "模型", '"]; x ["']
)
def test_names_in_a_picture_stay_text(name):
    net = text_format.Parse(layer("Input", "", "x") + conv("x", "y"), caffe_pb2.NetParameter())
    net.name = net.layer[1].name = net.layer[1].top[0] = name
    assert drawn_text(net).count(name) == 3
