import numpy as np
import pytest
import torch
from torch import nn

import edgeyard
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.fold import folding
from edgeyard.tasks.metrics import agreement
from tests import support
from tests.support import Lambda, RepBlock, normal, with_recipe_weights

X = normal(1, 4, 6, 6)


def scaled_block(scale):
    return with_recipe_weights(Lambda(lambda m, x: m.block(x) * scale, block=RepBlock()))


@pytest.fixture
def faulty_pass(monkeypatch):
    @node_pass("leak a little", {"Relu"})
    def leak(edit, node):
        edit.replace({node.outputs[0]: edit("LeakyRelu", node.inputs[0], alpha=0.002)})

    monkeypatch.setattr(folding, "FOLDS", (*folding.FOLDS, leak))


@pytest.mark.parametrize("scale", [1e4, 1, 1e-4])
def test_a_correct_model_passes_at_any_scale(scale, tmp_path):
    (check,) = edgeyard.export(
        scaled_block(scale), X, out=tmp_path / "b"
    ).manifest.verification.checks
    assert (check.how, check.samples) == ("executed", 2)
    assert 0 < check.errors["output"] < 1e-6


@pytest.mark.parametrize("scale", [1e4, 1, 1e-4])
def test_a_wrong_pass_fails_at_any_scale_and_is_named(faulty_pass, scale, tmp_path):
    with pytest.raises(
        edgeyard.VerificationError, match="first diverged in the pass 'leak a little'"
    ):
        edgeyard.export(scaled_block(scale), X, out=tmp_path / "b")
    assert list(tmp_path.iterdir()) == []


def test_an_example_of_zeros_does_not_hide_a_fault(faulty_pass, tmp_path):
    with pytest.raises(edgeyard.VerificationError, match="generated probe"):
        edgeyard.export(nn.ReLU(), torch.zeros(1, 64), out=tmp_path / "b")


def test_failed_verification_exits_with_1(faulty_pass, cli, tmp_path):
    assert cli("export", "torch.nn:ReLU", "--input", "x:64", "-o", tmp_path / "b").status == 1


def test_a_crashing_pass_is_named_with_those_before_it(monkeypatch, tmp_path):
    crash = node_pass("divide by zero", {"Relu"})(lambda edit, node: 1 / 0)
    monkeypatch.setattr(folding, "FOLDS", (*folding.FOLDS, crash))
    with pytest.raises(
        edgeyard.EdgeyardError, match=r"'divide by zero' failed.*fold BatchNorm and branches"
    ):
        edgeyard.export(scaled_block(1), X, out=tmp_path / "b")


def test_a_model_that_keeps_state_is_blamed_itself(tmp_path):
    calls = iter(range(1, 99))
    with pytest.raises(edgeyard.VerificationError, match=r"keeps state between calls.*closure"):
        edgeyard.export(Lambda(lambda m, x: x * next(calls)), X, out=tmp_path / "b")


def test_a_source_that_is_not_finite_fails(tmp_path):
    with pytest.raises(
        edgeyard.VerificationError, match="source model's own 'output' is not finite"
    ):
        edgeyard.export(Lambda(lambda m, x: x / (x - x)), X, out=tmp_path / "b")


def test_a_model_that_takes_only_positive_inputs_gets_such_a_probe(cli, tmp_path):
    bundle = edgeyard.export(
        Lambda(lambda m, x: x.sqrt()), inputs={"x": (2, 9)}, out=tmp_path / "b"
    )
    assert bundle.probe()[0]["x"].min() > 0


def overflowing():
    return Lambda(
        lambda m, x: m.square(x).sqrt(), square=Lambda(lambda m, x: (1000 * x.relu()) ** 2)
    )


@pytest.mark.parametrize("target", ["tensorrt", "oak"])
def test_fp16_overflow_is_mended(target, tmp_path):
    support.assert_exports(overflowing(), X, tmp_path / "b", target)


def test_lost_digits_name_the_layer(tmp_path):
    model = Lambda(lambda m, x: m.back((x + 3000).abs() - 3000), back=nn.Linear(8, 8))
    with pytest.raises(edgeyard.VerificationError, match=r"first diverged at back/\w+, whose"):
        edgeyard.export(model, torch.randn(2, 8), out=tmp_path / "b", target="oak")


def test_the_users_data_is_verified_and_not_stored(tmp_path):
    (data := tmp_path / "data").mkdir()
    model = Lambda(lambda m, x: x * x)
    for index in range(5):
        np.savez(data / f"{index}.npz", x=normal(2, 8, seed=index))
    options = {"inputs": {"x": (2, 8)}, "data": data, "out": tmp_path / "b", "target": "tensorrt"}
    bundle = edgeyard.export(model, **options)
    assert bundle.manifest.verification.user_samples == 5
    assert not np.isin(
        bundle.probe()[0]["x"], [normal(2, 8, seed=index) for index in range(5)]
    ).any()

    np.save(data / "1_bright.npy", 300 * abs(normal(2, 8)))
    assert edgeyard.export(model, **options).manifest.fp32_nodes


def test_the_emulator_rounds_after_every_operator(tmp_path):
    # 2049 is not an FP16 number, so the sum loses what one rounding at the end would keep.
    class Cancel(nn.Module):
        def forward(self, large, small):
            return (large + small).abs() - large

    bundle = edgeyard.export(
        Cancel(), (normal(64), normal(64, seed=1)), out=tmp_path / "b", target="tensorrt"
    )
    answer = support.run(bundle, large=np.full(64, 2048.0), small=np.ones(64))
    assert not answer["output"].any()
    assert bundle.manifest.verification.checks[0].how == "emulated"


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([0.0, 0.0], [0.0, 0.0], None),
        ([1e-30, 0.0], [0.0, 0.0], "error of inf"),
        ([np.nan, 1.0], [1.0, 1.0], "not finite"),
        ([1.0], [1.0, 1.0], "shape"),
        ([3.0, 4.001], [3.0, 4.0], "error of 0.0002"),
        ([1, 2], [1, 3], "50.00%"),
    ],
)
def test_the_measure(actual, expected, problem):
    found = agreement.disagreement({"y": np.array(actual)}, {"y": np.array(expected)}, 1e-4, {})
    assert problem in found if problem else found is None
