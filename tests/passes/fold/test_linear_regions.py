import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.graphs import Graph
from tests.support import Lambda, assert_exports, normal, operators, with_recipe_weights


def test_three_branches_become_one_convolution():
    g = Graph()
    x = g.input(1, 8, 7, 9)
    dense, point = g.norm(g.conv(x, 8, 8), 8), g.norm(g.conv(x, 8, 8, (1, 1)), 8)
    assert operators(g.folded(g.Add(g.Add(dense, point), g.norm(x, 8)))) == {"Conv": 1}


def test_shift_before_zero_padding_is_exact_on_the_border_and_explained():
    g = Graph()
    ones, zeros = np.ones(2), np.zeros(2)
    y = g.conv(g.BatchNormalization(g.input(1, 2, 4, 4), 2 * ones, ones, zeros, ones), 2, 2)
    assert operators(g.folded(y)) == {"Add": 1, "Conv": 1}
    assert "border" in g.reasons(y)


def test_norm_before_a_convolution_without_padding_goes():
    g = Graph()
    y = g.conv(g.norm(g.input(1, 4, 6, 6), 4), 4, 4, pads=None)
    assert operators(g.folded(y)) == {"Conv": 1}


@pytest.mark.parametrize("op_type", ["Add", "Mul"])
def test_constant_along_the_width_is_not_taken_for_the_channels(op_type):
    g = Graph()
    y = getattr(g, op_type)(g.conv(g.input(1, 3, 8, 8), 3, 8), g.normal(8))
    assert operators(g.folded(y)) == {"Conv": 1, op_type: 1}


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": None},
        {"auto_pad": "VALID"},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
    ],
)
def test_default_and_automatic_padding(attributes, size):
    g = Graph()
    y = g.norm(g.conv(g.input(1, 4, size, size), 4, 4, (3, 4), **attributes), 4)
    assert operators(g.folded(y)) == {"Conv": 1}


def test_reflecting_pad_is_not_taken_for_zeros():
    g = Graph()
    x = g.input(1, 4, 6, 6)
    padded = g.Pad(x, [0, 0, 1, 1] * 2, mode="reflect")
    y = g.Add(g.norm(g.conv(padded, 4, 4, pads=None), 4), g.conv(x, 4, 4, (1, 1)))
    assert operators(g.folded(y)) == {"Pad": 1, "Conv": 2, "Add": 1}
    assert "reflect" in g.reasons(y)


def test_zero_pad_joins_its_convolution():
    g = Graph()
    padded = g.Pad(g.input(1, 4, 6, 6), [0, 0, 0, 0, 0, 0, 1, 1])
    assert operators(g.folded(g.conv(padded, 4, 4, pads=None, strides=[2, 2]))) == {"Conv": 1}


def test_a_tensor_that_something_else_uses_stays_right():
    g = Graph()
    conv = g.conv(g.input(1, 8, 6, 6), 8, 8)
    outputs = (g.norm(conv, 8), g.Relu(conv))
    assert operators(g.folded(*outputs)) == {"Conv": 1, "BatchNormalization": 1, "Relu": 1}
    assert "used elsewhere" in g.reasons(*outputs)


def test_a_cheap_layer_is_not_copied_into_the_branches_after_it():
    g = Graph()
    x = g.conv(g.input(1, 8, 32, 32), 8, 16, (1, 1))
    folded = g.folded(g.Add(g.norm(x, 16), g.conv(x, 16, 16, group=16)))
    assert [list(w.dims) for w in folded.graph.initializer if len(w.dims) == 4] == [
        [16, 8, 1, 1],
        [16, 1, 3, 3],
    ]


def test_a_shared_weight_stays_right():
    g = Graph()
    weight = g.constant(g.normal(4, 4, 3, 3))
    first, second = (g.Conv(g.input(1, 4, 6, 6), weight) for _ in range(2))
    assert operators(g.folded(g.norm(first, 4), second)) == {"Conv": 2}


def test_a_norm_that_feeds_several_layers_folds_into_each():
    g = Graph()
    x = g.norm(g.input(1, 16, 8, 8), 16)
    assert operators(g.folded(*(g.conv(x, 16, 16, (1, 1)) for _ in range(3)))) == {"Conv": 3}


def test_branches_merge_past_a_foreign_addend():
    g = Graph()
    x, other = g.input(1, 8, 6, 6), g.input(1, 8, 6, 6)
    y = g.Sub(g.Sub(other, g.conv(x, 8, 8)), g.conv(x, 8, 8, (1, 1)))
    assert operators(g.folded(y)) == {"Conv": 1, "Add": 1}


def test_a_bottleneck_is_cheaper_left_alone():
    g = Graph()
    y = g.conv(g.conv(g.input(1, 128, 8, 8), 128, 8, (1, 1)), 8, 128, (1, 1))
    assert operators(g.folded(y)) == {"Conv": 2}
    assert "cost more" in g.reasons(y)


def test_a_bottleneck_beside_a_full_kernel_is_free():
    g = Graph()
    x = g.input(1, 64, 8, 8)
    narrow = g.conv(g.conv(x, 64, 8, (1, 1), bias=False), 8, 64)
    assert operators(g.folded(g.Add(narrow, g.conv(x, 64, 64)))) == {"Conv": 1}


def test_activation_between_convolutions_is_explained():
    g = Graph()
    y = g.conv(g.Relu(g.conv(g.input(1, 4, 6, 6), 4, 4)), 4, 4, (1, 1))
    assert operators(g.folded(y)) == {"Conv": 2, "Relu": 1}
    assert g.reasons(y) == "ReLU between the convolutions"


def test_padding_between_two_kernels_is_not_merged():
    g = Graph()
    y = g.conv(g.conv(g.input(1, 8, 6, 6), 8, 8, bias=False, group=8), 8, 8, group=8)
    assert operators(g.folded(y)) == {"Conv": 2}
    assert "padding between" in g.reasons(y)


@pytest.mark.parametrize(("counted", "left"), [(1, {"Conv": 1}), (0, {"AveragePool": 1, "Sub": 1})])
def test_average_folds_only_where_it_counts_its_padding(counted, left):
    g = Graph()
    x = g.input(1, 4, 6, 6)
    pooled = g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counted)
    assert operators(g.folded(g.Sub(pooled, x))) == left


def test_linear_layers_and_their_norm():
    g = Graph()
    x = g.norm(g.input(2, 16), 16)
    heads = (
        g.Gemm(x, g.normal(5, 16), g.normal(5), transB=1, alpha=0.5, beta=2.0),
        g.Add(g.MatMul(x, g.normal(16, 5)), g.normal(5)),
    )
    assert operators(g.folded(g.Div(g.Add(*heads), 2.0))) == {"Gemm": 1}


def test_linear_layers_over_tokens():
    g = Graph()
    x = g.input(1, 6, 6)  # as many tokens as channels, to catch a mix-up of the two
    y = g.Mul(
        g.Add(
            g.MatMul(g.Add(g.MatMul(x, g.normal(6, 24)), g.normal(24)), g.normal(24, 6)),
            g.normal(6),
        ),
        g.normal(6),
    )
    assert operators(g.folded(g.Add(x, y))) == {"MatMul": 1, "Add": 1}
    assert operators(g.folded(g.norm(g.MatMul(x, g.normal(6, 6)), 6)))["BatchNormalization"] == 1


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda g, x: g.Reshape(x, [12, 6]), lambda g, x: g.Reshape(x, [2, 6, 6])),
        (lambda g, x: g.Transpose(x, perm=[0, 2, 1]),) * 2,
    ],
)
def test_norm_over_tokens_folds_through_its_reshapes(there, back):
    g = Graph()
    linear = g.Add(g.MatMul(g.input(2, 6, 5), g.normal(5, 6)), g.normal(6))
    y = g.Relu(back(g, g.norm(there(g, linear), 6)))
    assert operators(g.folded(y)) == {"MatMul": 1, "Add": 1, "Relu": 1}


def test_a_norm_that_a_reshape_turns_across_the_channels_stays():
    g = Graph()
    y = g.norm(g.Reshape(g.MatMul(g.input(2, 6, 5), g.normal(5, 6)), [2, 4, 9]), 4)
    assert "BatchNormalization" in operators(g.folded(y))


@pytest.mark.parametrize("pooled", [False, True])
def test_norm_before_a_classifier(pooled):
    g = Graph()
    x = g.norm(g.input(2, 4, 3, 3), 4)
    y = g.Gemm(g.Flatten(g.GlobalAveragePool(x) if pooled else x), g.normal(4 if pooled else 36, 5))
    assert set(operators(g.folded(y))) - {"GlobalAveragePool"} == {"Flatten", "Gemm"}


@pytest.mark.parametrize("group", [1, 2])
def test_norm_after_conv_transpose(group):
    g = Graph()
    y = g.ConvTranspose(
        g.input(1, 4, 5, 5), g.normal(4, 6 // group, 3, 3), g.normal(6), group=group, strides=[2, 2]
    )
    assert operators(g.folded(g.Mul(g.norm(y, 6), 3.0))) == {"ConvTranspose": 1}


def test_dynamic_dimensions_stay_dynamic():
    g = Graph()
    x = g.input(2, 4, 6, 7, declared=("N", 4, "H", "W"))
    folded = g.folded(g.Add(g.norm(g.conv(x, 4, 4), 4), g.conv(x, 4, 4, (1, 1))))
    assert operators(folded) == {"Conv": 1}
    assert folded.graph.input[0].type.tensor_type.shape.dim[2].dim_param == "H"


@pytest.mark.parametrize(("opset", "after"), [(11, 13), (13, 13), (21, 21)])
def test_opset_is_kept_from_13_on(opset, after):
    g = Graph(opset=opset)
    folded = g.folded(g.Dropout(g.norm(g.conv(g.input(1, 4, 6, 6), 4, 4), 4)))
    assert (operators(folded), folded.opset_import[0].version) == ({"Conv": 1}, after)


def test_weights_are_rounded_once():
    g = Graph()
    y = g.Conv(g.input(1, 1, 2, 2), np.ones((1, 1, 1, 1)))
    factors = g.positive(40)
    for factor in factors:
        y = g.Mul(y, factor)
    (weight,) = g.folded(y).graph.initializer
    assert onnx.numpy_helper.to_array(weight).item() == np.float32(
        factors.astype(np.float64).prod()
    )


@pytest.mark.parametrize(
    "reorder",
    [
        lambda x: x[:, [2, 1, 0]],
        lambda x: x.flip(1),
        lambda x: torch.cat([x[:, 2:], x[:, 1:2], x[:, :1]], 1),
    ],
)
def test_input_normalisation_and_channel_order(reorder, tmp_path):
    mean, std = torch.tensor([[[0.4]], [[0.5]], [[0.6]]]), torch.tensor([[[0.2]], [[0.3]], [[0.4]]])
    model = Lambda(
        lambda m, x: m.conv((reorder(x) / 255 - mean) / std), conv=nn.Conv2d(3, 8, 3, padding=1)
    )
    bundle = assert_exports(model, 255 * abs(normal(1, 3, 8, 8)), tmp_path / "b")
    assert operators(bundle) == {"Add": 1, "Conv": 1}


class NormAndPad(nn.BatchNorm2d):
    """Pads with what the norm makes of zero, as Diverse Branch Blocks do."""

    def forward(self, x):
        filling = self.bias - self.running_mean * self.weight / (self.running_var + self.eps).sqrt()
        y = functional.pad(super().forward(x), [1] * 4)
        for border in (np.s_[:, :, :1], np.s_[:, :, -1:], np.s_[..., :1], np.s_[..., -1:]):
            y[border] = filling.view(1, -1, 1, 1)
        return y


@pytest.mark.parametrize("stride", [1, 2])
def test_diverse_branch_block(stride, tmp_path):
    def conv(size, **options):
        return nn.Conv2d(16, 16, size, bias=False, **options)

    branches = [
        [conv(3, padding=1, stride=stride)],
        [conv(1, stride=stride)],
        [conv(1), NormAndPad(16), conv(3, stride=stride)],
        [conv(1), NormAndPad(16), nn.AvgPool2d(3, stride)],
    ]
    layers = nn.ModuleList(nn.Sequential(*branch, nn.BatchNorm2d(16)) for branch in branches)
    block = with_recipe_weights(
        Lambda(lambda m, x: sum(branch(x) for branch in m.branches), branches=layers)
    )
    assert operators(assert_exports(block, normal(2, 16, 8, 8), tmp_path / "b")) == {"Conv": 1}


def test_fixed_filters(tmp_path):
    sobel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]).expand(8, 1, 3, 3)

    def edges(m, x):
        across, down = (functional.conv2d(x, k, padding=1, groups=8) for k in (sobel, sobel.mT))
        return m.norm(m.scale(across + down))

    model = with_recipe_weights(
        Lambda(edges, scale=nn.Conv2d(8, 8, 1, groups=8), norm=nn.BatchNorm2d(8))
    )
    assert operators(assert_exports(model, normal(1, 8, 6, 6), tmp_path / "b")) == {"Conv": 1}
