"""The same scripts under real pycaffe and under ours."""

import pytest

import caffe as pycaffe

NET = """tables every_blob repeated_backward gradient_ascent backward_with_no_forward
editing_between_layers editing_weights_after_a_pass tops_do_not_follow_later_edits reshaping surgery
sharing_and_files all_batches callbacks stages_and_memory_data python_layers process_state
shrinking_before_a_partial_pass changing_weights_that_were_at_rest
assigning_a_weight_blob editing_weights_before_backward"""
SOLVER = "editing_between_steps callbacks snapshots_and_sharing python_training placeholders"
SOLVER += " seeding_diffs_without_a_loss gradients_made_on_start weights_that_get_one_diff"
UTILITIES = "net_spec coordinates messages images classifying classifier detector"
# Rounding differences grow over the iterations.
TRAINING = 1e-4


@pytest.mark.parametrize("script", NET.split())
def test_net_scripts_match_pycaffe(script, assert_same_script):
    assert_same_script(f"net_scripts.{script}")


@pytest.mark.parametrize("script", UTILITIES.split())
def test_utility_scripts_match_pycaffe(script, assert_same_script):
    assert_same_script(f"utility_scripts.{script}")


@pytest.mark.parametrize("script", SOLVER.split())
def test_solver_scripts_match_pycaffe(script, assert_same_script):
    assert_same_script(f"solver_scripts.{script}", TRAINING)


@pytest.mark.parametrize(
    "options",
    [{}, {"header": "force_backward: true\n"}, {"iter_size": 2, "momentum": 0}],
    ids=["plain", "forced", "accumulated"],
)
def test_steps_leave_caffes_values_in_every_blob(options, assert_same_script):
    assert_same_script("solver_scripts.blobs_after_steps", TRAINING, **options)


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_solver_classes_match_pycaffe(kind, assert_same_script):
    assert_same_script("solver_scripts.each_class", TRAINING, kind=kind)


@pytest.mark.parametrize(
    "job",
    ["net_scripts.holding_views", "solver_scripts.holding_views", "solver_scripts.seeded_dropout"],
)
def test_held_views_and_seeds_match_pycaffe_on_the_cpu(job, assert_same_script):
    """On a GPU, Caffe's held views are not refreshed either, and its random numbers differ."""
    pycaffe.set_mode_cpu()
    assert_same_script(job, TRAINING)


def test_mtcnn_over_an_image_pyramid(zoo, live_caffe, assert_same_script):
    folder = zoo / "kpzhang93-MTCNN_face_detection_alignment/code/codes/MTCNNv1/model"
    assert_same_script("net_scripts.pyramid", real=live_caffe, folder=str(folder))
