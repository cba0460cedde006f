"""Every form of model, from the source to a running bundle."""

import copy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision.transforms.functional as transforms
from PIL import Image
from torch import nn

import edgeyard
from tests import support
from tests.graphs import Graph
from tests.support import (
    CPU_TARGETS,
    TARGETS,
    Lambda,
    RepBlock,
    assert_exports,
    normal,
    operators,
    relative_error,
    run,
    with_recipe_weights,
)

USER_CODE = """
from torch import nn
from neighbour import WIDTH

def build(outputs=2):
    return nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.ReLU(), nn.Conv2d(WIDTH, outputs, 1))
"""


def test_a_module_in_training_mode_exports_as_in_eval_mode_and_is_left_alone(tmp_path):
    model = with_recipe_weights(nn.Sequential(RepBlock(), nn.Dropout(0.5))).train()
    model[0].point.eval()
    before, x = copy.deepcopy(model), normal(2, 4, 6, 6)

    bundle = edgeyard.export(model, torch.from_numpy(x), out=tmp_path / "b")

    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert operators(bundle) == {"Conv": 1, "Relu": 1}
    expected = before.eval()(torch.from_numpy(x)).detach()
    assert relative_error(run(bundle, input=x)["output"], expected) < 1e-6


class TakesDict(nn.Module):
    def forward(self, batch):
        image = batch["image"]
        return {"z": image.relu(), "a": image.sigmoid(), "mask": image.amax(1), "loss": None}


@pytest.mark.parametrize("target", TARGETS)
def test_inputs_and_outputs_are_matched_by_name(target, tmp_path):
    image, mask = normal(1, 3, 4, 6), normal(1, 4, 6)
    example = {"mask": torch.from_numpy(mask), "image": torch.from_numpy(image)}
    bundle = edgeyard.export(TakesDict(), example, out=tmp_path / "b", target=target)
    answer = run(bundle, image=image, mask=mask)
    assert list(answer) == ["z", "a", "mask"]
    for name, output in answer.items():
        assert relative_error(output, TakesDict()(example)[name]) < 1e-3


def test_inputs_given_by_shape_find_their_arguments(tmp_path):
    class Difference(nn.Module):
        def forward(self, left, right):
            return left - right

    def export(model, **inputs):
        return edgeyard.export(model, inputs=inputs, out=tmp_path / "b")

    assert run(export(TakesDict(), image=(1, 1, 1, 1)), image=-np.ones((1, 1, 1, 1)))["z"] == 0
    assert run(export(Difference(), right=(1,), left=(1,)), left=[3.0], right=[1.0])["output"] == 2
    with pytest.raises(edgeyard.InputError, match="no argument lft"):
        export(Difference(), right=(1,), lft=(1,))


def test_keyword_tuple_and_plain_arguments(tmp_path):
    class Mixed(nn.Module):
        def forward(self, pair, scale, ids=None):
            return pair[0] * scale - pair[1], ids + 1

    x, y, ids = normal(2, 3), normal(2, 3, seed=1), np.array([3, 5])
    bundle = edgeyard.export(Mixed(), {"pair": (x, y), "scale": 2, "ids": ids}, out=tmp_path / "b")
    answer = run(bundle, ids=ids, pair_1=y, pair_0=x)
    np.testing.assert_allclose(answer["output_0"], 2 * x - y)
    np.testing.assert_array_equal(answer["output_1"], ids + 1)


def test_only_the_named_outputs_are_kept(tmp_path):
    model = Lambda(lambda m, x: {"aux": m.aux(x), "out": x.relu()}, aux=nn.Conv2d(4, 4, 3))
    bundle = edgeyard.export(model, torch.ones(1, 4, 6, 6), out=tmp_path / "b", outputs=["out"])
    assert operators(bundle) == {"Relu": 1}


@pytest.mark.parametrize("target", TARGETS)
def test_antialiased_resize_exports_for_every_target(target, tmp_path):
    model = Lambda(lambda m, x: transforms.resize(x, [8, 8]))
    assert (
        operators(assert_exports(model, normal(1, 3, 4, 4), tmp_path / "b", target))["Resize"] == 1
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_guarded_division_gives_zeros_on_zeros(target, tmp_path):
    model = Lambda(lambda m, x: x / (x.abs().sum() + 1e-8))
    bundle = assert_exports(model, normal(1, 8), tmp_path / "b", target)
    assert np.array_equal(run(bundle, x=np.zeros((1, 8), np.float32))["output"], np.zeros((1, 8)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("colour", [(255, 0, 0), (0, 0, 255)])
def test_a_pure_colour_gives_pytorchs_answer(small_ewasr, ewasr_bundle, target, colour):
    frame, horizon = np.full((64, 96, 3), colour, np.uint8), support.scene(64, 96)[1]
    bundle = ewasr_bundle(target)
    with edgeyard.load(bundle, emulate=target not in CPU_TARGETS) as runner:
        logits = runner.backend.infer(runner.task.preprocess({"image": frame, "imu": horizon}))[
            "logits"
        ]
    assert (
        relative_error(logits, support.torch_logits(small_ewasr, frame, horizon))
        < bundle.manifest.tolerance
    )
    swapped = support.torch_logits(small_ewasr, frame[..., ::-1], horizon)
    assert relative_error(logits, swapped) > 0.1


@pytest.mark.parametrize("target", TARGETS)
def test_masks_equal_pytorchs(small_ewasr, ewasr_bundle, target):
    frame, horizon = support.scene(64, 96)
    expected = support.torch_mask(small_ewasr, frame, horizon)
    assert np.bincount(expected.ravel()).min() > expected.size / 10
    mask = run(ewasr_bundle(target), image=frame, imu=horizon * 255)["mask"]
    assert mask.dtype == np.uint8
    assert (mask == expected).mean() >= (0.999 if target in CPU_TARGETS else 0.99)


def test_nodes_keep_their_modules_and_no_local_path_is_stored(ewasr_bundle):
    bundle = ewasr_bundle()
    names = [
        node.name
        for node in onnx.load(bundle.path / "model.onnx").graph.node
        if node.op_type == "Conv"
    ]
    assert {"backbone.layer2.0.downsample.0", "decoder.sim4.conv_gc"} <= {
        name.partition("/")[0] for name in names
    }
    for contents in support.contents(bundle.path).values():
        assert str(Path(edgeyard.__file__).parents[1]).encode() not in contents
        assert b"site-packages" not in contents


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_new_weights_under_the_same_name_give_a_new_artifact(target, tmp_path):
    x, name, answers = normal(1, 4, 6, 6), "tests.support:RepBlock", []
    for scale in (1, 2):
        model = with_recipe_weights(RepBlock())
        model.identity.weight.data *= scale
        torch.save(model.state_dict(), tmp_path / "best.pth")
        bundle = edgeyard.export(
            name, x, weights=tmp_path / "best.pth", out=tmp_path / "b", target=target
        )
        for _ in ("compiled", "cached"):
            answers.append(run(bundle, x=x)["output"])
            assert relative_error(answers[-1], model(torch.from_numpy(x)).detach()) < 1e-6
    assert relative_error(answers[0], answers[-1]) > 0.1


def test_a_python_file_with_options_and_neighbours(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "net.py").write_text(USER_CODE)
    (tmp_path / "neighbour.py").write_text("WIDTH = 4")
    command = [
        "export",
        f"{tmp_path}/net.py:build",
        "--input",
        "frame:1x3x8x8",
        "--set",
        "outputs=5",
        "-o",
        tmp_path / "b",
    ]

    refused = cli(*command)
    assert (refused.status, "--untrained" in refused.err) == (2, True)
    done = cli(*command, "--untrained")
    assert done.status == 0
    assert "UNTRAINED" in done.out
    assert "frame float32 1x3x8x8" in done.out
    assert "output float32 1x5x6x6" in done.out
    assert "UNTRAINED" not in cli(*command, "--weights", "own").out


def test_an_onnx_file_with_open_sizes(cli, tmp_path):
    g = Graph(opset=11)
    x = g.input(1, 4, 6, 7, declared=("N", 4, "H", "W"))
    y = g.Add(g.norm(g.conv(x, 4, 4), 4), x)
    onnx.save(g.model(y), tmp_path / "m.onnx")

    refused = cli("export", tmp_path / "m.onnx", "-o", tmp_path / "b")
    assert (refused.status, "--input x0:" in refused.err) == (2, True)
    assert (
        cli("export", tmp_path / "m.onnx", "-o", tmp_path / "b", "--input", "x0:1x4x6x7").status
        == 0
    )
    bundle = edgeyard.Bundle.open(tmp_path / "b")
    assert operators(bundle) == {"Conv": 1}
    assert list(run(bundle, **g.feeds)) == [y]


@pytest.mark.parametrize("unknown", [-1, 0])
@pytest.mark.parametrize("opset", [11, 18])
def test_a_size_written_as_a_number_may_be_open(tmp_path, unknown, opset):
    g = Graph(opset=opset)
    proto = g.model(g.Relu(g.conv(g.input(2, 3, 4, 4), 3, 2)))
    for value in (*proto.graph.input, *proto.graph.output):  # the others keep the traced size
        value.type.tensor_type.shape.dim[0].dim_value = unknown
    onnx.save(proto, path := tmp_path / "open.onnx")
    assert edgeyard.export(path, out=tmp_path / "b").manifest.outputs[0].shape == (1, 2, 4, 4)
    bundle = edgeyard.export(path, out=tmp_path / "b", inputs={"x0": (3, 3, 4, 4)})
    assert bundle.manifest.outputs[0].shape == (3, 2, 4, 4)


@pytest.mark.parametrize("target", TARGETS)
def test_layers_without_a_bias_in_any_number_of_dimensions(target, tmp_path):
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1, bias=False),
        nn.BatchNorm3d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d((2, 3, 4)),
        nn.Flatten(1, 2),
        nn.ConvTranspose2d(8, 4, 2, 2, bias=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.Flatten(2),
        nn.Conv1d(4, 2, 3, bias=False),
        nn.ConvTranspose1d(2, 2, 2, 2, bias=False),
    )
    assert_exports(with_recipe_weights(model), normal(1, 2, 3, 4, 6), tmp_path / "b", target)


def test_a_fine_tuned_timm_model(cli, tmp_path):
    model = with_recipe_weights(timm.create_model("test_resnet", num_classes=2))
    torch.save({"state_dict_ema": model.state_dict()}, tmp_path / "best.pth")
    options = [
        "--classes",
        "buoy,=boat",
        "--size",
        "32x32",
        "--mean",
        "0.1,0.2,0.3",
        "--std",
        "0.5,0.6,0.7",
    ]

    done = cli(
        "export",
        "timm/test_resnet",
        "--weights",
        tmp_path / "best.pth",
        *options,
        "-o",
        tmp_path / "b",
    )

    for printed in ("buoy, =boat", "32x32", "mean 0.1, 0.2, 0.3; std 0.5, 0.6, 0.7", "EMA weights"):
        assert printed in done.out
    config = timm.data.resolve_model_data_config(model)
    config |= {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.6, 0.7)}
    for size in ((50, 71), (97, 40), (20, 23)):
        frame = support.scene(*size)[0]
        expected = model(timm.data.create_transform(**config)(Image.fromarray(frame))[None])[0]
        logits = run(edgeyard.Bundle.open(tmp_path / "b"), image=frame)["logits"]
        assert relative_error(logits, expected.detach()) < 1e-5


def test_untrained_is_refused_until_asked_for_and_then_marks_everything(cli, tmp_path):
    command = [
        "export",
        "ewasr_resnet18",
        "--size",
        "64x64",
        "--set",
        "mixer=",
        "-o",
        tmp_path / "b",
    ]
    refused = cli(*command)
    assert (refused.status, "--weights published" in refused.err) == (2, True)
    assert not (tmp_path / "b").exists()

    Image.fromarray(support.scene(40, 50)[0]).save(tmp_path / "frame.png")
    assert "UNTRAINED" in cli(*command, "--untrained").out
    assert "UNTRAINED" in cli("info", tmp_path / "b").out
    assert (
        "UNTRAINED" in cli("bench", tmp_path / "b", "--runs", 2, "--json", tmp_path / "r.json").out
    )
    assert '"untrained": true' in (tmp_path / "r.json").read_text()
    assert (
        "UNTRAINED"
        in cli("run", tmp_path / "b", tmp_path / "frame.png", "-o", tmp_path / "out").out
    )
    assert "UNTRAINED" in Image.open(tmp_path / "out/masks/frame.png").info["Warning"]
    shutil.copy(tmp_path / "b/model.onnx", tmp_path / "copy.onnx")
    assert "UNTRAINED" in cli("export", tmp_path / "copy.onnx", "-o", tmp_path / "c").out


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.pt2"], "could run code"),
        (["missing.onnx"], "cannot be read as ONNX"),
        (["missing.pth"], "not a file"),
        (["missing.py:build", "--untrained"], "No such file"),
        (["tests.support:nothing", "--untrained"], "no attribute 'nothing'"),
        (["tests.support:RepBlock", "--untrained"], "--input x:"),
        (
            ["tests.support:RepBlock", "--untrained", "--input", "x:1x3x8x8"],
            "fails on x [1, 3, 8, 8]",
        ),
        (
            ["tests.support:RepBlock", "--untrained", "--input", "x:1x4x8x8", "--size", "8"],
            "do not apply",
        ),
        (["tests.exporters.test_export:Branching", "--input", "x:2"], "cannot capture"),
        (["ewasr_resnet18", "--weights", "missing.pth"], "missing.pth is not a file"),
        (["ewasr_resnet18", "--target", "tpu"], "no target 'tpu'"),
        (["ewasr_resnet18", "--target", "oak", "--precision", "fp32"], "takes fp16"),
        (["ewasr_resnet18", "--target", "oak", "--shaves", "17"], "equal to 16"),
        (["ewasr_resnet18", "--target", "tensorrt", "--jetpack", "5.1"], "one of 6.0"),
        (["ewasr_resnet18", "--shaves", "4"], "no option 'shaves'"),
        (["ewasr_resnet18", "--mean", "1,2"], "takes 3 numbers"),
        (["ewasr_resnet18", "--input", "1x3"], "NAME:SHAPE"),
        (
            ["ewasr_resnet18", "--untrained", "--set", "mixer=", "--std", "0,1,1"],
            "--std is not valid",
        ),
        (
            ["ewasr_resnet18", "--untrained", "--set", "mixer=", "--fit", "crop"],
            "hide the frame's edges",
        ),
    ],
)
def test_bad_input_gets_a_short_error(cli, tmp_path, arguments, message):
    outcome = cli("export", *arguments, "-o", tmp_path / "b")
    assert outcome.status == 2
    assert message in outcome.err.splitlines()[-1]
    assert len(outcome.err) < 700
    assert list(tmp_path.iterdir()) == []
