"""INT8 gives the same answers on x86 CPUs with and without VNNI."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

import edgeyard
from edgeyard.bundle import GRAPH, seal
from edgeyard.calibration.int8 import Quantiser
from edgeyard.calibration.weight_pairs import saturation_facts
from edgeyard.manifest import Manifest, Origin, TensorSpec
from edgeyard.passes.core import cost
from edgeyard.passes.fold.folding import editable
from edgeyard.runtimes import onnx_runtime
from edgeyard.runtimes.registry import get_target
from edgeyard.runtimes.saturation import CANNOT_SATURATE, may_saturate
from edgeyard.targets.openvino import backend as open_vino
from tests import without_vnni
from tests.graphs import Graph, prepared
from tests.support import operators, relative_error

RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": open_vino}
# Twice, so that the second answer comes from the cache of compiled models.
_RUN_BUNDLES = """
import json, sys, numpy as np, edgeyard
def run(folder):
    with edgeyard.load(folder, 1) as runner:
        (y,) = runner.backend.infer({"x0": np.load(folder + ".npy")}).values()
        return y.tolist(), runner.backend.description
print(json.dumps({folder: [run(folder), run(folder)] for folder in sys.argv[1:]}))
"""


def run_without_vnni(script, *arguments):
    if problem := without_vnni.obstacle():
        pytest.skip(problem)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=without_vnni.environment()))


def write_bundle(folder, model, x, target, facts):
    folder.mkdir()
    ir.save(model, folder / GRAPH)
    np.save(folder.with_suffix(".npy"), x)
    fields = {"target": target, "precision": "int8", "opset": 18, "tolerance": 0.05}
    fields["inputs"] = (TensorSpec(name="x0", shape=x.shape, dtype="float32"),)
    fields["outputs"] = (TensorSpec(name=model.graph.outputs[0].name, shape=(), dtype="float32"),)
    fields |= {"layers": tuple(cost.layers(model.graph)), "target_facts": facts}
    return str(seal(folder, Manifest(model=Origin(name="test"), **fields)).path)


def random_layer(g):
    """One layer, with weights and inputs near their peaks, where sums saturate first."""

    def weights(*shape):
        signs = g.random.choice([1, -1], (shape[0],) + (1,) * (len(shape) - 1))
        return signs * g.random.choice([1, 0.9, 0.1, -0.5], shape, p=[0.3, 0.2, 0.4, 0.1])

    width, groups = g.random.choice([1, 1, 2, 3, 4, 6, 7, 16, 34]), g.random.choice([1, 1, 2, 16])
    outputs, form = g.random.choice([1, 2, 8, 17]), g.random.randint(7)
    if form == 0:
        return g.MatMul(g.input(1, 5, int(width * groups)), weights(outputs, width * groups).T)
    if form == 1:
        return g.Gemm(g.input(1, int(width * groups)), weights(outputs, width * groups), transB=1)
    rank, kernel = g.random.choice([1, 2, 2, 2, 3]), int(g.random.choice([1, 2, 3, 5]))
    groups = 1 if rank == 3 else groups  # which stays in float
    step, dilation = g.random.randint(1, 3, 2).tolist()
    return g.Conv(
        g.input(1, int(width * groups), *[5] * rank),
        weights(outputs * groups, width, *[kernel] * rank),
        group=groups,
        strides=[step] * rank,
        dilations=[dilation] * rank,
        pads=[kernel // 2 * dilation] * 2 * rank,
    )


def check_on_both_kinds_of_cpu(expected, slower):
    """`expected` gives each bundle's exact output."""
    for folder, answers in run_without_vnni(_RUN_BUNDLES, *expected).items():
        with edgeyard.load(folder, 1) as runner:
            (here,) = runner.backend.infer({"x0": np.load(f"{folder}.npy")}).values()
            saturates = RUNTIMES[runner.manifest.target].kernels_saturate()
            assert ("no VNNI" in runner.backend.description) == (slower and saturates)
        assert relative_error(here, expected[folder]) < 2e-3, folder
        for y, description in answers:
            assert relative_error(np.float32(y), expected[folder]) < 2e-3, folder
            assert ("no VNNI" in description) == slower


def exact_output(model, feeds):
    (y,) = onnx_runtime.evaluate(ir.to_proto(model).SerializeToString(), feeds).values()
    return y


@pytest.mark.parametrize("target", RUNTIMES)
def test_our_weights_run_exactly_on_the_fastest_kernels(target, tmp_path):
    expected = {}
    for seed in range(40):
        g = Graph(seed)
        model = prepared(g, g.Neg(random_layer(g)))
        shape, lowest = g.feeds["x0"].shape, -(seed % 2)
        feeds = [{"x0": np.float32(g.random.choice([1, 1, 1, lowest], shape))} for _ in range(10)]
        converted = Quantiser(model, get_target(target).int8, lambda: feeds).convert()  # noqa: B023
        facts = saturation_facts(converted.graph)
        assert facts == CANNOT_SATURATE
        folder = write_bundle(tmp_path / str(seed), converted, feeds[0]["x0"], target, facts)
        expected[folder] = exact_output(converted, feeds[0])
    check_on_both_kinds_of_cpu(expected, slower=False)


def full_range_graphs():
    """The usual forms of a quantised layer. Each gives the mean of its input's 16 channels."""
    u8, s8, scale = np.uint8(0), np.int8(0), 1 / (127 * 16)
    kernel, matrix = np.full((4, 16, 1, 1), 127, np.int8), np.full((16, 4), 127, np.int8)

    def rounded(g, x, zero=u8):
        return g.DequantizeLinear(g.QuantizeLinear(x, 1.0, zero), 1.0, zero)

    def conv(g, weight, zero=u8):
        return rounded(g, g.Conv(rounded(g, g.input(1, 16, 2, 2), zero), weight), zero)

    def shared(g):
        weight, zero = g.constant(np.full((16, 16, 1, 1), 127, np.int8)), g.constant(s8)
        y = conv(g, g.DequantizeLinear(weight, scale, zero))
        return rounded(g, g.Conv(y, g.DequantizeLinear(weight, scale, zero)))

    def qlinear(g):
        x = g.QuantizeLinear(g.input(1, 16, 2, 2), 1.0, u8)
        return g.DequantizeLinear(g.QLinearConv(x, 1.0, u8, kernel, scale, s8, 1.0, u8), 1.0, u8)

    def dynamic(g, op, weight, *shape):
        x, step, zero = g.DynamicQuantizeLinear(g.input(*shape), outputs=3)
        return g.Mul(g.Cast(getattr(g, op)(x, weight, zero, s8), to=1), g.Mul(step, scale))

    return {
        "per channel": lambda g: conv(
            g, g.DequantizeLinear(kernel, np.full(4, scale), np.zeros(4, np.int8), axis=0)
        ),
        "no zero point": lambda g: conv(g, g.DequantizeLinear(kernel, scale)),
        "signed": lambda g: conv(g, g.DequantizeLinear(kernel, scale, s8), s8),
        "unsigned weights": lambda g: conv(
            g, g.DequantizeLinear(np.full(kernel.shape, 255, np.uint8), scale, np.uint8(128))
        ),
        "quantised as it loads": lambda g: conv(
            g, g.DequantizeLinear(g.QuantizeLinear(kernel * scale, scale, s8), scale, s8)
        ),
        "shared weights": shared,
        "MatMul": lambda g: g.MatMul(
            rounded(g, g.input(3, 16)), g.DequantizeLinear(matrix, scale, s8)
        ),
        "QLinearConv": qlinear,
        "MatMulInteger": lambda g: dynamic(g, "MatMulInteger", matrix, 3, 16),
        "ConvInteger": lambda g: dynamic(g, "ConvInteger", kernel, 1, 16, 2, 2),
    }


@pytest.mark.parametrize("target", RUNTIMES)
def test_full_8_bit_weights_run_exactly_without_vnni(target, tmp_path):
    expected = {}
    for name, build in full_range_graphs().items():
        g = Graph()
        model = ir.from_proto(g.model(build(g)))
        assert saturation_facts(model.graph) == {}
        x = np.full_like(g.feeds["x0"], value := 120 if name == "signed" else 250)
        folder = write_bundle(tmp_path / name, model, x, target, {})
        expected[folder] = np.full(tuple(model.graph.outputs[0].shape), value, np.float32)
    check_on_both_kinds_of_cpu(expected, slower=True)


def test_both_runtimes_are_seen_to_saturate_without_vnni():
    script = """
import json
from edgeyard.runtimes import onnx_runtime
from edgeyard.targets.openvino import backend as open_vino
checks = onnx_runtime.kernels_saturate, open_vino.kernels_saturate, open_vino.has_bf16
print(json.dumps([check() for check in checks]))
"""
    assert run_without_vnni(script) == [True, True, False]


def test_the_first_releases_int8_bundles_are_right_without_vnni():
    script = """
import json, sys, numpy as np, edgeyard
sys.modules["onnx"] = sys.modules["onnx_ir"] = None  # as on the base install
def worst_error(folder):
    with edgeyard.load(folder) as runner:
        feeds, expected = runner.bundle.probe()
        return float(abs(runner.backend.infer(feeds)["logits"] / expected["logits"] - 1).max())
print(json.dumps([worst_error(folder) for folder in sys.argv[1:]]))
"""
    folders = [Path(__file__).parents[1] / "stored" / f"bundle-1-int8-{name}" for name in RUNTIMES]
    assert max(run_without_vnni(script, *folders)) < 0.01


@pytest.mark.parametrize("target", RUNTIMES)
def test_an_exported_bundle_records_that_it_cannot_saturate(target, tmp_path):
    g = Graph()
    onnx.save(g.model(g.conv(g.Relu(g.conv(g.input(1, 3, 8, 8), 3, 8)), 8, 3)), tmp_path / "m.onnx")
    (frames := tmp_path / "frames").mkdir()
    for number in range(8):
        Image.fromarray(g.random.randint(0, 256, (8, 8, 3), np.uint8)).save(
            frames / f"{number}.png"
        )
    settings = {"task": "segmentation", "precision": "int8", "data": frames, "max_drop": "none"}
    bundle = edgeyard.export(tmp_path / "m.onnx", out=tmp_path / "b", target=target, **settings)
    assert not may_saturate(edgeyard.Bundle.open(bundle).manifest)


@pytest.mark.parametrize("target", [*RUNTIMES, "tensorrt"])
def test_only_neighbouring_weights_share_their_range_and_only_on_a_cpu(target):
    g = Graph()
    weight = np.float32([[1, 0, -1, 1], [1, 1, 0, 0]])
    model = prepared(g, g.Gemm(g.input(64, 4), weight, transB=1))
    feeds = [{"x0": np.float32(g.random.choice([-1, 1], (64, 4)))}]
    (rounded,) = Quantiser(model, get_target(target).int8, lambda: feeds).weights.values()
    pair = 127 if target == "tensorrt" else 64
    assert rounded.whole[0].tolist() == [[127, 0, -127, 127], [pair, pair, 0, 0]]


def test_onnxruntime_leaves_a_kept_layer_in_float(tmp_path):
    g = Graph()
    x = g.input(1, 4, 8, 8)
    for channels in (4, 8, 8):
        x = g.Relu(g.conv(x, channels, 8))
    model, rules = editable(g.model(g.conv(x, 8, 8))), get_target("onnxruntime").int8
    converted = Quantiser(model, rules, lambda: [g.feeds], {}).convert(["block2/Conv"])
    graph, optimised = ir.to_proto(converted).SerializeToString(), tmp_path / "optimised.onnx"
    onnx_runtime.Session(graph, optimise=True, save_to=optimised, exact_int8=False)
    assert operators(onnx.load(optimised))["QLinearConv"] == 2
