import pytest

from tests.helpers import refused, run_layer

CONCAT = {
    "channels": ("", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 2, 4, 5)]),
    "batch": ("axis: 0", [(2, 3), (1, 3)]),
    "last_axis": ("axis: -1", [(2, 3, 4), (2, 3, 1)]),
    "old_field": ("concat_dim: 2", [(2, 3, 4), (2, 3, 1)]),
    "one_bottom": ("", [(2, 3)]),
}


@pytest.mark.parametrize("case", CONCAT)
def test_concat(case, assert_matches_caffe):
    options, bottoms = CONCAT[case]
    assert_matches_caffe(f'type: "Concat" concat_param {{ {options} }}', bottoms)


@pytest.mark.parametrize("tops", [1, 3])
def test_split(tops, assert_matches_caffe):
    assert_matches_caffe('type: "Split"', [(2, 3)], tops=tops)


def test_concat_names_the_shapes_that_differ():
    with refused("[[2, 3, 4], [2, 3, 5]]", "except on axis 1"):
        run_layer('type: "Concat"', [(2, 3, 4), (2, 3, 5)])
