"""INT8 calibration, on seeded random graphs."""

import numpy as np
import onnx_ir as ir
import pytest

from edgeyard.calibration.gptq import round_weights
from edgeyard.calibration.int8 import Quantiser
from edgeyard.calibration.layers import find_layers
from edgeyard.calibration.observers import Moments
from edgeyard.runtimes.registry import get_target
from edgeyard.targets.openvino.backend import import_openvino
from tests.graphs import Graph, output, prepared
from tests.support import relative_error


def on_openvino(model, feeds):
    core, config = import_openvino().Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    read = core.read_model(ir.to_proto(model).SerializeToString())
    return core.compile_model(read, "CPU", config)(feeds)[0]


def random_network(g):
    def conv(x):
        scales = np.exp(g.normal(8, 1, 1, 1))
        groups = g.random.choice([1, 2, 8])
        return g.Conv(
            x, g.normal(8, 8 // groups, 3, 3) * scales / 8, g.normal(8), group=groups, pads=[1] * 4
        )

    def swapped(x):
        return g.Concat(*g.Split(x, [3, 5], axis=1, outputs=2)[::-1], axis=1)

    steps = [
        lambda a, b: conv(a),
        lambda a, b: g.Relu(conv(a)),
        lambda a, b: g.Add(a, b),
        lambda a, b: g.Mul(a, g.Sigmoid(conv(g.GlobalAveragePool(b)))),
        lambda a, b: g.Mul(g.Tanh(b), a),
        lambda a, b: g.Mul(a, g.ReduceMax(g.Sigmoid(b), [1])),
        lambda a, b: g.Add(a, g.ReduceMean(b, [2, 3])),
        lambda a, b: g.Clip(a, 0.0, 2.0),
        lambda a, b: g.MaxPool(a, kernel_shape=[3, 3], pads=[1] * 4),
        lambda a, b: swapped(a),
        lambda a, b: g.Mul(
            a, g.Sigmoid(g.conv(g.Transpose(g.conv(b, 8, 1), perm=[0, 2, 1, 3]), 8, 1))
        ),
        lambda a, b: g.Transpose(
            g.MatMul(g.Transpose(a, perm=[0, 2, 3, 1]), g.normal(8, 8) / 3), perm=[0, 3, 1, 2]
        ),
        lambda a, b: g.Transpose(a, perm=[0, 2, 1, 3]),
    ]
    values = [conv(g.input(1, 8, 8, 8))]
    for _ in range(8):
        other = values[g.random.randint(len(values))]
        values.append(steps[g.random.randint(len(steps))](values[-1], other))
    return conv(values[-1])


@pytest.mark.parametrize("seed", range(40))
def test_equalisation_is_exact_and_int8_is_close(seed):
    g = Graph(seed)
    model = prepared(g, random_network(g))
    feeds = [{"x0": g.normal(1, 8, 8, 8)} for _ in range(12)]
    target = ["onnxruntime", "openvino", "tensorrt"][seed % 3]
    rules = get_target(target).int8
    quantiser, expected = Quantiser(model, rules, lambda: feeds), output(model, feeds[0])
    assert relative_error(output(quantiser.model, feeds[0]), expected) < 1e-5
    assert relative_error(output(quantiser.convert(), feeds[0]), expected) < 0.15
    if target == "openvino":
        assert relative_error(on_openvino(quantiser.convert(), feeds[0]), expected) < 0.15


def test_openvino_joins_tensors_that_can_be_negative():
    g = Graph()
    joined = g.Concat(g.conv(g.input(1, 8, 12, 16), 8, 16), g.input(1, 1, 12, 16), axis=1)
    model = prepared(g, g.conv(joined, 17, 16, (1, 1)))
    converted = Quantiser(model, get_target("openvino").int8, lambda: [g.feeds]).convert()
    assert relative_error(on_openvino(converted, g.feeds), output(model, g.feeds)) < 0.02


@pytest.mark.parametrize("seed", range(12))
def test_patches_are_what_a_convolution_multiplies_by(seed):
    g = Graph(seed)
    kernel, strides, dilations = (g.random.randint(1, 4, 2).tolist() for _ in range(3))
    window = {
        "strides": strides,
        "dilations": dilations,
        "pads": g.random.randint(0, 3, 4).tolist(),
    }
    model = prepared(g, g.conv(g.input(2, 4, 9, 8), 4, 6, kernel, group=1 + seed % 2, **window))
    (layer,) = find_layers(model.graph)
    products = layer.matrix() @ layer.patches(g.feeds["x0"], 999, g.random)
    expected = output(model, g.feeds).swapaxes(0, 1).reshape(6, -1)
    assert relative_error(products.reshape(6, -1) + layer.bias()[:, None], expected) < 1e-5


@pytest.mark.parametrize("block", [100, 34])
def test_compensated_rounding_beats_the_nearest_and_keeps_the_mean(block):
    g = Graph()
    weight, x = g.normal(1, 6, 100), (g.normal(100, 5) @ g.normal(5, 4000) + 3)[None]
    (moments := Moments(block)).add(x)
    rounded = round_weights(weight, moments, has_bias=True)
    errors = (rounded.whole * rounded.scales - weight) @ x + rounded.shift[:, None]
    nearest = (np.rint(weight / rounded.scales) * rounded.scales - weight) @ x
    assert errors.var(2).sum() < 0.3 * nearest.var(2).sum()
    assert abs(errors.mean(2)).max() < 1e-4
