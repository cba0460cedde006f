import itertools
import json

import numpy as np
import pytest

import edgeyard
from edgeyard.runtimes.onnx_runtime import Session


def test_stages_percentiles_and_fps_on_a_fake_clock(ewasr_bundle):
    warm_up = [9.0] * 12
    runs = ([0, 0.001, inference / 1000, 0.002] for inference in range(1, 102))
    ticks = itertools.accumulate([*warm_up, *itertools.chain.from_iterable(runs)])

    (result,) = edgeyard.bench(ewasr_bundle(), runs=101, clock=ticks.__next__).results

    latency = result.latency_ms
    assert (
        latency["inference"].p50,
        latency["inference"].p90,
        latency["inference"].p99,
    ) == pytest.approx((51, 91, 100))
    assert (
        latency["preprocess"].p50,
        latency["postprocess"].p50,
        latency["total"].p50,
    ) == pytest.approx((1, 2, 54))
    assert result.fps == pytest.approx(1000 / 54)


def test_the_command_prints_and_saves(cli, ewasr_bundle, tmp_path):
    paths = [ewasr_bundle(target).path for target in ("onnxruntime", "openvino")]
    done = cli(
        "bench",
        *paths,
        "--runs",
        5,
        "--threads",
        1,
        "--frame-size",
        "90x160",
        "--json",
        tmp_path / "r.json",
    )
    assert done.status == 0
    for word in ("p50", "p90", "p99", "preprocess", "inference", "postprocess", "FPS", "90x160"):
        assert done.out.count(word) >= 2
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (saved["format_version"], saved["environment"]["edgeyard"]) == (1, edgeyard.__version__)
    for result in saved["results"]:
        assert result["threads"] == 1
        assert len(samples := result["samples_ms"]["inference"]) == 5
        assert result["latency_ms"]["inference"]["p50"] == pytest.approx(
            np.median(samples), abs=1e-5
        )


def test_a_runtime_that_misses_the_probe_is_not_timed(cli, ewasr_bundle, monkeypatch):
    path, infer = ewasr_bundle().path, Session.infer
    monkeypatch.setattr(
        Session, "infer", lambda self, feeds: {"logits": -infer(self, feeds)["logits"]}
    )
    outcome = cli("bench", path)
    assert (outcome.status, outcome.out) == (1, "")


def test_a_device_bundle_is_never_timed_on_the_emulator(cli, ewasr_bundle):
    outcome = cli("bench", ewasr_bundle("tensorrt").path)
    assert (outcome.status, outcome.out) == (2, "")
