"""The parts of calibration, on seeded random graphs."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

from edgeyard.calibration.float_sessions import float_session
from edgeyard.calibration.gptq import round_weights
from edgeyard.calibration.int8 import Quantiser
from edgeyard.calibration.layers import find_layers
from edgeyard.calibration.observers import Moments
from edgeyard.calibration.overflow import SAFE, measure_peaks
from edgeyard.calibration.rescaling import rescale
from edgeyard.compression.cascaded_upsampling import cascade_upsampling
from edgeyard.compression.low_rank import factorise
from edgeyard.compression.rounded_offsets import round_offsets
from edgeyard.data.options import DataOptions
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.passes.core import cost
from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.fold.folding import editable
from edgeyard.passes.lower.channels_last import matmul_to_conv, shift_before_transpose
from edgeyard.runtimes.registry import get_target
from edgeyard.targets.openvino.backend import import_openvino
from edgeyard.tasks import frame_task
from edgeyard.verification.splits import split
from tests.graphs import Graph
from tests.support import relative_error


def output(model, feeds):
    return next(iter(float_session(model.clone()).infer(feeds).values()))


def on_openvino(model, feeds):
    core, config = import_openvino().Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    read = core.read_model(ir.to_proto(model).SerializeToString())
    return core.compile_model(read, "CPU", config)(feeds)[0]


def prepared(graph, y):
    model = editable(graph.model(y))
    ir.passes.common.ShapeInferencePass()(model)
    return model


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


@pytest.mark.parametrize("seed", range(20))
def test_rescaling_is_exact_and_leaves_nothing_out_of_range(seed):
    g = Graph(seed)
    x = g.input(1, 4, 6, 6)
    big = g.Mul(g.Relu(g.conv(x, 4, 4)), 10 ** g.random.uniform(2, 6))
    steps = [
        lambda a: g.Add(a, big),
        lambda a: g.conv(a, 4, 4),
        lambda a: g.Sqrt(g.Add(g.Mul(a, a), 1.0)),
        lambda a: g.Sqrt(g.Pow(a, 2.0)),
        lambda a: g.Sub(a, g.ReduceMean(a, [2, 3])),
        lambda a: g.Div(g.MatMul(a, a), 1e5),
    ]
    y = big
    for _ in range(3):
        y = steps[g.random.randint(len(steps))](y)
    model = prepared(g, g.Div(y, g.ReduceMax(y, keepdims=1)))
    expected = output(model, g.feeds)
    rescale(model.graph, measure_peaks(model, lambda: [g.feeds]))
    peaks = measure_peaks(model, lambda: [g.feeds])
    assert max(map(peaks.within, model.graph)) <= SAFE
    assert max(peaks.of(x) for x in model.graph.initializers.values() if x.uses()) <= SAFE
    assert relative_error(output(model, g.feeds), expected) < 1e-5


@pytest.mark.parametrize(("steps", "stride"), [(2, 1), (4, 2)])
def test_coarse_offsets_are_exact_for_offsets_on_their_grid(steps, stride):
    g = Graph(opset=20)
    x, offsets = g.input(1, 3, 6, 8), g.input(1, 18, 6 // stride, 8 // stride)
    window = {"pads": [1] * 4, "strides": [stride] * 2}
    model = prepared(g, g.DeformConv(x, g.normal(5, 3, 3, 3), offsets, g.normal(5), **window))
    on_grid = np.rint(g.feeds[offsets] * 4 * steps) / steps  # many leave the map
    expected = output(model, g.feeds | {offsets: on_grid})
    assert PassManager(model).apply(round_offsets(steps)) == 1
    assert (
        relative_error(output(model, g.feeds | {offsets: on_grid + 0.4 / steps}), expected) < 1e-5
    )


@pytest.mark.parametrize("outputs", [192, 400])
@pytest.mark.parametrize(("used", "factored"), [(20, 1), (256, 0)])
def test_only_a_layer_whose_inputs_use_few_directions_is_factored(outputs, used, factored):
    g = Graph()
    model = prepared(g, g.conv(g.input(1, 256, 16, 16), 256, outputs, (1, 1)))
    basis, macs = g.normal(256, used), cost.measure(model.graph).macs
    feeds = [{"x0": (basis @ g.normal(used, 256) + 5).reshape(1, 256, 16, 16)} for _ in range(5)]
    expected = output(model, feeds[4])
    assert factorise(model, lambda: feeds[:4], 4) == factored
    assert (cost.measure(model.graph).macs < macs / 2) == factored
    assert relative_error(output(model, feeds[4]), expected) < 1e-3


def test_a_sequence_is_split_into_stretches(tmp_path):
    wide = np.array(
        Image.fromarray(Graph().random.randint(0, 256, (4, 12, 3), np.uint8)).resize((120, 32))
    )
    for number in range(40):
        Image.fromarray(wide[:, number : number + 32]).save(tmp_path / f"{number:02d}.png")
    task = frame_task(TaskSpec(kind="classification", frame=FrameSpec(size=(8, 8))), Path)
    calibration, tested = split(tmp_path, None, task, DataOptions(), hold_out=True)
    assert sorted(calibration.indices) == [*range(10), *range(20, 30)]
    assert sorted(tested.indices) == [*range(10, 20), *range(30, 40)]


@pytest.mark.parametrize("matrices", [[(5, 3)], [(1, 2, 3), (1, 5, 2)]])
def test_the_forms_with_channels_last_are_exact(matrices):
    g = Graph()
    frame = g.Add(g.Transpose(g.input(1, 4, 6, 3), perm=[0, 3, 1, 2]), g.normal(3, 1, 1))
    y = g.Reshape(g.Relu(frame), [1, 3, 24])
    for shape in matrices:
        y = g.MatMul(g.input(*shape), y)
    model = prepared(g, g.Reshape(y, [1, 5, 4, 6]))
    expected, manager = output(model, g.feeds), PassManager(model)
    assert (manager.apply(shift_before_transpose), manager.apply(matmul_to_conv)) == (1, 1)
    assert relative_error(output(model, g.feeds), expected) < 1e-6


def test_a_cascade_enlarges_one_map_to_the_full_size_and_stays_close():
    g = Graph()
    y = g.input(1, 8, 32, 32)
    for factor_ in (8, 2, 4, 2):
        small = g.input(1, 8, 32 // factor_, 32 // factor_)
        y = g.Add(y, g.enlarge(small, factor_, "linear"))
    model = prepared(g, y)
    expected = output(model, g.feeds)
    assert PassManager(model).apply(cascade_upsampling) == 1
    sizes = [node.outputs[0].shape[2] for node in model.graph if node.op_type == "Resize"]
    assert sizes == [8, 16, 32]
    assert 1e-3 < relative_error(output(model, g.feeds), expected) < 0.15  # on white noise
