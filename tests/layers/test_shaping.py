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


X = (2, 6, 3, 4)
CASES = {
    "slice_evenly": ('type: "Slice"', [X], 3),
    "slice_points": ('type: "Slice" slice_param { axis: -1 slice_point: [1, 3] }', [X], 3),
    "slice_old_field": ('type: "Slice" slice_param { slice_dim: 0 }', [X], 2),
    "slice_into_one": ('type: "Slice"', [(2, 3)], 1),
    "flatten": ('type: "Flatten"', [X], 1),
    "flatten_all": ('type: "Flatten" flatten_param { axis: 0 }', [X], 1),
    "flatten_middle": ('type: "Flatten" flatten_param { axis: 1 end_axis: -2 }', [X], 1),
    "flatten_nothing": ('type: "Flatten" flatten_param { axis: 2 end_axis: 1 }', [X], 1),
    "reshape": ('type: "Reshape" reshape_param { shape { dim: [4, 36] } }', [X], 1),
    "reshape_copy_and_infer": (
        'type: "Reshape" reshape_param { shape { dim: [0, -1, 0] } }',
        [X],
        1,
    ),
    "reshape_part": (
        'type: "Reshape" reshape_param { shape { dim: [2, -1] } axis: 1 num_axes: 1 }',
        [X],
        1,
    ),
    "reshape_copy_from_axis": (
        'type: "Reshape" reshape_param { shape { dim: [0, 2, 2] } axis: 2 }',
        [X],
        1,
    ),
    "reshape_appends": ('type: "Reshape" reshape_param { shape { dim: 1 } axis: -1 }', [X], 1),
    "reshape_inserts": (
        'type: "Reshape" reshape_param { shape { dim: 1 } axis: -3 num_axes: 0 }',
        [X],
        1,
    ),
    "reshape_to_a_scalar": ('type: "Reshape"', [(1, 1)], 1),
    "crop": ('type: "Crop"', [X, (1, 1, 2, 3)], 1),
    "crop_one_offset": ('type: "Crop" crop_param { axis: 1 offset: 1 }', [X, (5, 4, 2, 2)], 1),
    "crop_each_offset": (
        'type: "Crop" crop_param { axis: -2 offset: [0, 2] }',
        [X, (2, 6, 3, 1)],
        1,
    ),
    "crop_all_axes": ('type: "Crop" crop_param { axis: 0 offset: [1, 2] }', [(3, 5), (2, 2)], 1),
    "tile": ('type: "Tile" tile_param { tiles: 3 }', [(2, 3, 2)], 1),
    "many_tiles": ('type: "Tile" tile_param { tiles: 17 }', [(2, 2)], 1),
    "tile_batch": ('type: "Tile" tile_param { axis: 0 tiles: 2 }', [(2, 3)], 1),
    "tile_last_axis": ('type: "Tile" tile_param { axis: -1 tiles: 1 }', [(2, 3)], 1),
    "silence": ('type: "Silence"', [(2, 3), (4,)], 0),
}


@pytest.mark.parametrize("case", CASES)
def test_shaping(case, assert_matches_caffe):
    assert_matches_caffe(*CASES[case])


@pytest.mark.parametrize(
    ("layer", "bottoms", "tops", "message"),
    [
        ('type: "Slice"', [X], 4, "does not divide into 4 equal parts"),
        ('type: "Slice" slice_param { slice_point: 1 }', [X], 3, "1 slice_points for 3 tops"),
        ('type: "Slice" slice_param { slice_point: [2, 2] }', [X], 3, "must increase"),
        ('type: "Slice" slice_param { slice_point: 7 }', [X], 2, "to at most 6"),
        ('type: "Slice" slice_param { axis: 1 slice_dim: 1 }', [X], 2, "both axis and the old"),
        ('type: "Flatten" flatten_param { axis: 3 end_axis: 1 }', [X], 1, "comes before axis 3"),
        ('type: "Reshape" reshape_param { shape { dim: [-1, -1] } }', [X], 1, "Only one dim"),
        ('type: "Reshape" reshape_param { shape { dim: [5, -1] } }', [X], 1, "has 144 values"),
        ('type: "Reshape" reshape_param { shape { dim: [0, 9] } }', [X], 1, "shape [2, 9]"),
        ('type: "Reshape" reshape_param { shape { dim: [0, 0] } }', [(3,)], 1, "no axis to copy"),
        ('type: "Reshape" reshape_param { axis: 3 num_axes: 2 }', [X], 1, "out of range"),
        ('type: "Crop" crop_param { offset: 1 }', [X, X], 1, "at offsets [1, 1]"),
        ('type: "Crop"', [X, (2, 6, 3)], 1, "[2, 6, 3], does not fit"),
        ('type: "Crop" crop_param { offset: [0, 0, 0] }', [X, X], 1, "3 offsets for the 2 axes"),
        ('type: "Tile"', [X], 1, "tiles is 0"),
        ('type: "Tile" tile_param { tiles: 2000000000 }', [X], 1, "fewer than 2^31 values"),
    ],
)
def test_bad_options_are_named(layer, bottoms, tops, message):
    with refused("layer 'tested'", message):
        run_layer(layer, bottoms, tops)
