import pytest

from edgeyard.passes.core import cost
from tests.graphs import Graph
from tests.support import operators


def macs_left(g, *outputs):
    manager = g.manager(*outputs)
    return cost.measure(manager.model.graph).macs


def order(model):
    return [node.op_type for node in model.graph.node]


def test_per_pixel_work_goes_before_a_nearest_upsampling():
    g = Graph()
    large = g.enlarge(g.input(1, 16, 3, 4), 8)
    y = g.Mul(
        g.Sigmoid(g.norm(g.conv(large, 16, 32, (1, 1)), 32)), g.Relu(g.conv(large, 16, 32, (1, 1)))
    )
    assert order(g.folded(y))[-2:] == ["Mul", "Resize"]
    assert macs_left(g, y) == 2 * 16 * 32 * 3 * 4


def test_only_linear_work_goes_before_a_bilinear_upsampling():
    g = Graph()
    y = g.Relu(g.conv(g.enlarge(g.input(1, 32, 4, 4), 4, "linear"), 32, 8, (1, 1)))
    assert order(g.folded(y)) == ["Conv", "Resize", "Relu"]
    assert "not linear" in g.reasons(y)


def test_widening_stays_after_an_upsampling_where_that_is_cheaper():
    g = Graph()
    y = g.conv(g.enlarge(g.input(1, 2, 8, 8), 2, "linear"), 2, 64, (1, 1))
    assert order(g.folded(y)) == ["Resize", "Conv"]


def test_a_constant_that_varies_over_the_map_stays_after_it():
    g = Graph()
    y = g.Add(g.enlarge(g.input(1, 8, 4, 4), 2), g.normal(8))
    assert order(g.folded(y)) == ["Resize", "Add"]


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_floor"}],
)
def test_3x3_after_nearest_upsampling_needs_four_ninths(factor, attributes):
    g = Graph()
    y = g.conv(g.enlarge(g.input(1, 64, 20, 24), factor, **attributes), 64, 32)
    assert order(g.folded(y)) == ["Conv", "DepthToSpace", "Slice"]
    assert macs_left(g, y) == 4 * 64 * 32 * factor**2 * 21 * 25


def test_pixels_repeated_unevenly_are_left():
    g = Graph()
    large = g.enlarge(g.input(1, 64, 20, 24), 2, coordinate_transformation_mode="align_corners")
    assert order(g.folded(g.conv(large, 64, 32))) == ["Resize", "Conv"]


def test_convolution_splits_over_a_concatenation_with_an_upsampled_part():
    g = Graph()
    parts = (g.input(1, 16, 32, 32), g.input(1, 1, 32, 32), g.enlarge(g.input(1, 64, 16, 16), 2))
    y = g.conv(g.Concat(*parts, axis=1), 81, 32)
    assert operators(g.folded(y)) == {
        "Concat": 1,
        "Conv": 2,
        "DepthToSpace": 1,
        "Slice": 1,
        "Add": 1,
    }


@pytest.mark.parametrize(
    ("outputs", "left"), [(8, {"Conv": 2, "Add": 1}), (257, {"Concat": 1, "Conv": 1})]
)
def test_one_mask_channel_is_split_off_only_where_that_pays(outputs, left):
    g = Graph()
    joined = g.Concat(g.input(1, 256, 16, 16), g.input(1, 1, 16, 16), axis=1)
    assert operators(g.folded(g.conv(joined, 257, outputs, (1, 1)))) == left


@pytest.mark.parametrize(("outputs", "left"), [(4, {"Conv": 1, "Split": 1}), (256, {"Conv": 3})])
def test_siblings_merge_where_reading_the_input_dominates(outputs, left):
    g = Graph()
    x = g.input(1, 64, 8, 8)
    heads = [g.conv(x, 64, outputs, (1, 1), bias) for bias in (True, False, True)]
    assert operators(g.folded(*heads)) == left


def test_siblings_that_are_concatenated_become_one_convolution():
    g = Graph()
    x = g.input(1, 16, 8, 8)
    assert operators(g.folded(g.Concat(g.conv(x, 16, 8), g.conv(x, 16, 24), axis=1))) == {"Conv": 1}


@pytest.mark.parametrize(
    ("channels", "macs"), [(8, 8 * 24 * 8 + 400 * 8 * 8), (96, 2 * 400 * 96 * 24)]
)
def test_matrix_products_take_the_cheaper_order(channels, macs):
    g = Graph()
    q, k, v = g.input(1, 400, channels), g.input(1, channels, 24), g.input(1, 24, channels)
    y = g.MatMul(g.Div(g.MatMul(q, k), 3.0), v)
    g.folded(y)
    assert macs_left(g, y) == macs


def test_matrix_products_regroup_to_the_left_too():
    g = Graph()
    y = g.MatMul(g.input(1, 64), g.MatMul(g.input(64, 64), g.input(64, 64)))
    g.folded(y)
    assert macs_left(g, y) == 2 * 64 * 64


def test_scales_and_residuals_move_onto_the_gate():
    g = Graph()
    x = g.input(1, 8, 16, 16)
    y = g.Add(x, g.Mul(g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))), g.normal(8, 1, 1)))
    folded = g.folded(y)
    assert [node.op_type for node in folded.graph.node if x in node.input] == [
        "GlobalAveragePool",
        "Mul",
    ]
    assert order(folded)[-1] == "Mul"


def test_heads_that_reach_no_output_go():
    g = Graph()
    x = g.Relu(g.input(1, 4, 6, 6))
    g.conv(x, 4, 4)
    folded = g.folded(g.Dropout(x))
    assert (order(folded), len(folded.graph.initializer)) == (["Relu"], 0)
