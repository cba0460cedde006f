"""The contract that every runner keeps."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import edgeyard
from tests.support import RepBlock, normal, relative_error, scene, with_recipe_weights

MODEL = with_recipe_weights(RepBlock())
X = normal(1, 4, 6, 6)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runners")
    return {
        target: edgeyard.export(MODEL, X, out=folder / target, target=target)
        for target in ("onnxruntime", "openvino", "tensorrt")
    }


@pytest.fixture(params=["onnxruntime", "openvino", "tensorrt", "emulator"])
def runner(request, bundles, gpu):
    gpu()
    bundle = bundles.get(request.param, bundles["tensorrt"])
    with edgeyard.load(bundle, threads=1, emulate=request.param == "emulator") as runner:
        yield runner


def is_right(runner, x, answer):
    expected = MODEL(torch.tensor(np.array(x), dtype=torch.float32)).detach()
    return relative_error(answer["output"], expected) < runner.manifest.tolerance


def test_threads_share_a_runner_and_answers_are_never_overwritten(runner):
    inputs = [normal(1, 4, 6, 6, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: runner(x=x), inputs))
    runner.close()
    assert all(is_right(runner, x, answer) for x, answer in zip(inputs, answers, strict=True))


def test_any_array_of_floats_is_taken_and_left_alone(runner):
    frozen = X.copy()
    frozen.flags.writeable = False
    for x in (
        X.astype(np.float64),
        X[:, ::-1],
        np.asfortranarray(X),
        frozen,
        torch.tensor(X).numpy(),
    ):
        before = x.copy()
        assert is_right(runner, x, runner(x=x))
        assert np.array_equal(x, before)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "takes x, and got none"),
        ({"x": X, "y": X}, "got x, y"),
        ({"x": X[0]}, "Expected x float32 1x4x6x6, and got x float32 4x6x6"),
        ({"x": X.astype(np.uint8)}, "got x uint8"),
    ],
)
def test_wrong_inputs_are_named(runner, inputs, message):
    with pytest.raises(edgeyard.InputError, match=message):
        runner(**inputs)


def test_a_closed_runner_says_so(runner):
    runner.close()
    with pytest.raises(edgeyard.InputError, match="closed"):
        runner(x=X)


def test_frames_are_checked_and_the_horizon_is_never_assumed(ewasr_bundle):
    frame, horizon = scene(30, 50)
    with edgeyard.load(ewasr_bundle()) as runner:
        assert runner(image=frame, imu=horizon[None] > 0)["mask"].shape == (30, 50)
        for inputs, message in (
            ({"image": frame}, "takes image, imu"),
            ({"image": frame, "imu": None}, "takes image, imu"),
            ({"image": frame / 255, "imu": horizon}, "uint8 RGB"),
            ({"image": frame, "imu": (3.0, 1.0)}, "horizon_mask"),
        ):
            with pytest.raises(edgeyard.InputError, match=message):
                runner(**inputs)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_running_loads_no_pytorch_and_reports_to_nobody(bundles, target, tmp_path):
    script = (
        "import json, sys, edgeyard; edgeyard.bench(sys.argv[1], runs=1);"
        "print(json.dumps([name for name, module in sys.modules.items() if module]))"
    )
    keep = {name: os.environ[name] for name in ("PATH", "EDGEYARD_CACHE")}
    command = [sys.executable, "-c", script, bundles[target].path]
    loaded = json.loads(subprocess.check_output(command, env=keep | {"HOME": str(tmp_path)}))
    assert not {"torch", "onnx", "onnx_ir", "openvino_telemetry"} & set(loaded)
    assert list(tmp_path.iterdir()) == []  # both runtimes' telemetry leaves an id there


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "edgeyard", "export", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--weights" in done.stdout
    assert not {"numpy", "torch", "cv2"} & imported


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_a_damaged_or_unwritable_cache_changes_no_answer(bundles, target, tmp_path, monkeypatch):
    def check():
        with edgeyard.load(bundles[target]) as runner:
            assert is_right(runner, X, runner(x=X))

    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path))
    check()
    (cached,) = (path for path in tmp_path.rglob("*") if path.is_file())
    check()
    cached.write_bytes(cached.read_bytes()[:100])
    check()
    monkeypatch.setenv("EDGEYARD_CACHE", str(cached))
    check()
