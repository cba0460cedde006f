"""Reading `edgeyard.yaml`."""

import sys
from pathlib import Path

import pytest

import edgeyard
from edgeyard.exporters.project import UNNAMED, plan
from tests import tiny

PROJECT = """
model: best.ckpt
data: frames
jetpack: 6.1
bundles:
  orin: &orin {target: tensorrt, precision: int8, jetpack: "6.2"}
  nano: {<<: *orin, precision: fp16, data: null}
  older: {target: tensorrt}
  camera: {target: oak}
"""


@pytest.fixture
def read(tmp_path):
    def configs(text, **given):
        (tmp_path / "edgeyard.yaml").write_text(text)
        return plan({"config": tmp_path / "edgeyard.yaml", "out": "out", **given})[1]

    return configs


def test_a_bundle_overrides_the_top_and_takes_only_its_own_targets_options(read, tmp_path):
    configs = read(PROJECT)
    assert [(name, x.target.name, x.precision, x.data) for name, x in configs.items()] == [
        ("orin", "tensorrt", "int8", tmp_path / "frames"),
        ("nano", "tensorrt", "fp16", None),
        ("older", "tensorrt", None, tmp_path / "frames"),
        ("camera", "oak", None, tmp_path / "frames"),
    ]
    assert [configs[x].target.options.jetpack for x in ("nano", "older")] == ["6.2", "6.1"]


def test_the_callers_options_override_every_bundle(read):
    configs = read(PROJECT, data="other", jetpack=7.2, bundle=["nano", "camera"])
    assert [(name, x.data) for name, x in configs.items()] == [
        ("nano", Path("other")),
        ("camera", Path("other")),
    ]
    assert configs["nano"].target.options.jetpack == "7.2"
    with pytest.raises(edgeyard.InputError, match="Choose one with --bundle"):
        read(PROJECT, target="oak")
    with pytest.raises(edgeyard.InputError, match=r"no bundle 'orn'\. Did you mean 'orin'"):
        read(PROJECT, bundle="orn")


def test_paths_are_relative_to_the_file_and_names_stay_names(read, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "names").write_text("boat\nbuoy\n")
    text = "{model: 'net.py:build', weights: w/a.pth, classes: names, horizon: h.csv, data: /d}"
    config = read(text)[UNNAMED]
    source = config.source
    assert (source.model, source.weights) == (f"{tmp_path}/net.py:build", f"{tmp_path}/w/a.pth")
    assert (source.classes, config.data) == (("boat", "buoy"), Path("/d"))
    assert config.data_options.horizon == tmp_path / "h.csv"
    for model, weights in [
        ("ewasr_resnet18", "published"),
        ("timm/resnet18.a1_in1k", "https://example.org/a.pth"),
        ("package.module:build", "own"),
    ]:
        config = read(f"model: {model}\nweights: {weights}\ndata: synthetic:8")[UNNAMED]
        assert (config.source.model, config.source.weights) == (model, weights)
        assert config.data == Path("synthetic:8")
    assert sys.path[0] == str(tmp_path.resolve())


def test_values_are_read_by_their_options_types_and_not_by_yamls_guesses(read):
    config = read("""
        model: net.onnx
        size: 384x512
        prompt: no
        max_drop: none
        tolerance: 1e-4
        classes: [yes, no, null, 007, 1.10]
        ema: no
        weights_key: 1
        mean: [0, 0.5, 1]
        inputs: {x: [1, 3], ids: "1x50:int64"}
        options: {eps: 1e-4, depth: 3, tag: "3", norm: null, fused: true, sizes: [1, 2], act: relu}
    """)[UNNAMED]
    source = config.source
    assert (source.size, source.ema, source.weights_key) == ((384, 512), False, "1")
    assert (config.data_options.prompt, config.budget.lifted, config.tolerance) == ("no", 1, 1e-4)
    assert (source.classes, source.mean) == (("yes", "no", "null", "007", "1.10"), (0, 0.5, 1))
    assert [str(x) for x in source.inputs] == ["x float32 1x3", "ids int64 1x50"]
    assert list(source.options.values()) == [1e-4, 3, "3", None, True, [1, 2], "relu"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-drop: 1", "no key 'max-drop'. Did you mean 'max_drop'"),
        ("bundels: {a: {}}", "Did you mean 'bundles'"),
        ("bundles: {a: {taget: oak}}", "Did you mean 'target'"),
        ("bundles: {a: {out: b}}", "no key 'out'"),
        ("model: other.onnx", "line 2: 'model' is given twice"),
        ("bundles: {a: {}, a: {}}", "'a' is given twice"),
        ("bundles: {a: {}, A: {}}", "but for capitals"),
        ("bundles: {../a: {}}", "cannot name a bundle's folder"),
        ("bundles: {.git: {}}", "cannot name a bundle's folder"),
        ("bundles: {'': {}}", "cannot name a bundle's folder"),
        ("bundles:", "is empty"),
        ("bundles: [a, b]", "line 2: Expected `key: value`"),
        ("bundles: {a: oak}", "Expected `key: value`"),
        ("bundles: {a: {target: [oak, openvino]}}", "bundle a: Give the name of one target"),
        ("bundles: {a: {}, b: {target: oak, precision: int8}}", "bundle b: The oak target takes"),
        ("bundles: {a: {target: oak}, b: {shaves: 4}}", "bundle b: .* no option 'shaves'"),
        ("shaves: 4\nbundles: {a: {}}", "no option 'shaves'"),
        ("target: tensorrt\njetpack: 6.10", "not 6.10"),
        ("target: oak\nshaves: yes", "yes"),
        ("options: {fused: no}", "no is ambiguous"),
        ("options: {depth: 010}", "010 is ambiguous"),
        ("data: ''", "data"),
        ("data: [a", "not valid YAML"),
        ("guard: &again [*again]", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_refused_before_any_work(text, message, tmp_path):
    (tmp_path / "net.onnx").write_bytes(tiny.graph())
    (file := tmp_path / "edgeyard.yaml").write_text(f"model: net.onnx\n{text}")
    with pytest.raises(edgeyard.InputError, match=message) as caught:
        edgeyard.export(config=file, out=tmp_path / "out")
    assert str(caught.value).startswith(str(file))
    assert not (tmp_path / "out").exists()


def test_a_file_with_no_bundles_means_what_its_command_would(cli, tmp_path):
    (tmp_path / "net.onnx").write_bytes(tiny.graph())
    (file := tmp_path / "edgeyard.yaml").write_text("model: net.onnx\nout: built")
    assert cli("export", "--config", file).status == 0
    assert edgeyard.Bundle.open(tmp_path / "built").manifest.target == "onnxruntime"
    targets = ["--target", "openvino", "--target", "onnxruntime"]
    assert cli("export", "--config", file, *targets, "-o", tmp_path / "two").status == 0
    for name in targets[1::2]:
        assert edgeyard.Bundle.open(tmp_path / "two" / name).manifest.target == name
