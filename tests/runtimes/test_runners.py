"""The contract that every runner keeps."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import edgeyard
from edgeyard.reports.doctor import examine
from tests import tiny

X = tiny.sample()
HARDWARE = pytest.mark.hardware
# What each needs installed, its bundle, and how it is loaded.
RUNNERS = {
    "onnxruntime": ("onnxruntime", "onnxruntime", "fp32", {}),
    "openvino": ("openvino", "openvino", "fp32", {}),
    "emulator": ("onnx_ir", "tensorrt", "fp16", {"emulate": True}),
    "fake gpu": ("tensorrt_rtx_bindings", "tensorrt", "fp16", {}),
    "fake gpu, pycuda": ("tensorrt_rtx_bindings", "tensorrt", "fp32", {}),
    "fake gpu, dla": ("tensorrt_rtx_bindings", "tensorrt", "fp16", {"dla": 0}),
    "fake oak": ("depthai", "oak", "fp16", {}),
    "real gpu": ("tensorrt", "tensorrt", "fp32", {}),
    "real gpu, fp16": ("tensorrt", "tensorrt", "fp16", {}),
    "real gpu, dla": ("tensorrt", "tensorrt", "fp16", {"dla": 0}),
    "real oak": ("depthai", "oak", "fp16", {}),
}


def require(module):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")


@pytest.fixture(params=[pytest.param(x, marks=[HARDWARE] * ("real" in x)) for x in RUNNERS])
def runner(request, tiny_bundle):
    module, target, precision, options = RUNNERS[kind := request.param]
    require(module)
    for finding in examine() if kind == "real oak" else ():
        if finding.ability == "run on oak" and not finding.works:
            pytest.skip(finding.detail)
    bundle = tiny_bundle(target, precision)
    if kind.startswith("fake gpu"):
        request.getfixturevalue("gpu")(pycuda="pycuda" in kind)
    if kind == "fake oak":
        request.getfixturevalue("oak")
    try:
        loaded = edgeyard.load(bundle, threads=1, **options)
    except edgeyard.InputError as error:
        if kind == "real gpu, dla" and "no DLA cores" in str(error):
            pytest.skip(str(error))
        raise
    with loaded:
        yield loaded


def is_right(runner, x, answer):
    assert answer["y"].dtype == np.float32
    # Each output is a sum of four products of about 1, so FP16 leaves an error of a few 1e-3.
    limit = 1e-5 if runner.manifest.precision == "fp32" else 2e-2
    assert answer["y"].shape == tiny.SHAPE
    return np.abs(answer["y"] - tiny.answer(x)).max() < limit


def test_a_stream_keeps_its_order(runner):
    samples = [{"x": tiny.sample(seed)} for seed in range(9)]
    streamed = list(runner.stream(samples))
    assert [id(inputs) for inputs, _ in streamed] == list(map(id, samples))
    assert all(is_right(runner, inputs["x"], answer) for inputs, answer in streamed)


def test_a_generator_may_refill_one_array(runner):
    def refilled(x):
        for seed in range(60):
            x[...] = tiny.sample(seed)
            yield {"x": x}

    infer = runner.backend.infer
    runner.backend.infer = lambda feeds: time.sleep(0.002) or infer(feeds)  # a device takes a while
    for seed, (inputs, answer) in enumerate(runner.stream(refilled(X.copy()))):
        assert np.array_equal(inputs["x"], tiny.sample(seed))
        assert is_right(runner, tiny.sample(seed), answer)
    assert seed == 59


def test_a_stream_answers_what_came_before_its_source_failed(runner):
    def failing():
        yield from ({"x": tiny.sample(seed)} for seed in range(3))
        raise EOFError

    answers = []
    with pytest.raises(EOFError):
        answers.extend(runner.stream(failing()))
    assert len(answers) == 3


def test_threads_share_a_runner_and_answers_are_never_overwritten(runner):
    inputs = [tiny.sample(seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: runner(x=x), inputs))
    runner.close()
    assert all(is_right(runner, x, answer) for x, answer in zip(inputs, answers, strict=True))


def test_any_array_of_floats_is_taken_and_left_alone(runner):
    frozen = X.copy()
    frozen.flags.writeable = False
    for x in (X.astype(np.float64), X[:, ::-1], np.asfortranarray(X), frozen):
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
    frame, horizon = np.zeros((30, 50, 3), np.uint8), np.ones((30, 50), np.uint8)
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
def test_running_loads_no_pytorch_and_reports_to_nobody(tiny_bundle, target, tmp_path):
    require(target)
    script = (
        "import json, sys, edgeyard; edgeyard.bench(sys.argv[1], runs=1, latency_only=True);"
        "print(json.dumps([name for name, module in sys.modules.items() if module]))"
    )
    keep = {name: os.environ[name] for name in ("PATH", "EDGEYARD_CACHE")}
    command = [sys.executable, "-c", script, tiny_bundle(target).path]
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
def test_a_damaged_or_unwritable_cache_changes_no_answer(
    tiny_bundle, target, tmp_path, monkeypatch
):
    require(target)

    def check():
        with edgeyard.load(tiny_bundle(target)) as runner:
            assert is_right(runner, X, runner(x=X))

    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path))
    check()
    (cached,) = (path for path in tmp_path.rglob("*") if path.is_file())
    check()
    cached.write_bytes(cached.read_bytes()[:100])
    check()
    monkeypatch.setenv("EDGEYARD_CACHE", str(cached))
    check()


@pytest.mark.parametrize("option", [{"dla": 0}, {"device": "some-id"}, {"camera": True}])
def test_another_targets_option_is_refused(tiny_bundle, option):
    with pytest.raises(edgeyard.InputError, match=f"'{next(iter(option))}' needs a bundle for"):
        edgeyard.load(tiny_bundle(), **option)
