"""Bundles of one export share their work, and neither change nor fail each other."""

import logging
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import yaml
from torch import nn

import edgeyard
from edgeyard.exporters import pipeline
from tests.graphs import Graph
from tests.support import normal, with_recipe_weights

BUNDLES = {
    "strict": {"precision": "int8", "max_drop": 20},
    "laptop": {"target": "openvino", "precision": "int8", "max_drop": 20},
    "plain": {},
    "loose": {"precision": "int8", "max_drop": 30, "float_share": "60%"},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a project file for a small graph with samples."""
    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path / "cache"))
    g = Graph()
    y = g.conv(g.Relu(g.norm(g.conv(g.input(1, 4, 6, 6), 4, 8), 8)), 8, 4)
    onnx.save(g.model(y), tmp_path / "net.onnx")
    (tmp_path / "samples").mkdir()
    for seed in range(80):
        np.savez(tmp_path / f"samples/{seed}.npz", x0=normal(1, 4, 6, 6, seed=seed))

    def write(bundles):
        top = {"model": "net.onnx", "data": "samples", "bundles": bundles}
        (file := tmp_path / "edgeyard.yaml").write_text(yaml.safe_dump(top, sort_keys=False))
        return file

    return write


@pytest.fixture
def steps(caplog, monkeypatch):
    """Counts the steps since the last call, by the first words of their progress lines."""
    monkeypatch.setattr(logging.getLogger("edgeyard"), "propagate", True)
    caplog.set_level(logging.INFO, "edgeyard")

    def count():
        found = Counter(message.split()[0] for message in caplog.messages)
        caplog.clear()
        return found

    return count


def assert_same(bundle, single):
    assert bundle.manifest.files == single.manifest.files
    assert bundle.manifest == single.manifest


def test_work_is_done_once_where_settings_agree_and_changes_no_bundle(project, steps, tmp_path):
    made = edgeyard.export(config=project(BUNDLES), out=tmp_path / "out", cache=False)

    done = steps()
    once = ("Loading", "Capturing", "Making", "Folding", "Reading", "Scoring")
    assert {step: done[step] for step in once} == dict.fromkeys(once, 1)
    assert (done["Lowering"], done["Calibrating"]) == (2, 2)  # once for each target
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(BUNDLES)
    assert list(made) == list(BUNDLES)
    for name, options in BUNDLES.items():
        given = {"data": tmp_path / "samples", "cache": False, **options}
        assert_same(made[name], edgeyard.export(tmp_path / "net.onnx", out=tmp_path / "b", **given))


def test_a_module_is_captured_once_for_targets_with_different_layouts(steps, tmp_path):
    model = with_recipe_weights(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)))
    given = {"example_inputs": torch.ones(1, 3, 16, 24), "task": "segmentation"}

    made = edgeyard.export(model, out=tmp_path, target=["openvino", "oak"], shaves=4, **given)

    assert steps()["Capturing"] == 1
    single = edgeyard.export(model, out=tmp_path / "b", target="oak", shaves=4, **given)
    for name in ("model.onnx", "probe.npz"):
        assert made["oak"].manifest.files[name] == single.manifest.files[name]
    assert [x.manifest.inputs[0].shape for x in made.values()] == [(1, 16, 24, 3), (1, 3, 16, 24)]


def test_a_quantised_file_is_rewritten_by_each_bundles_own_rules(project, tmp_path):
    first = edgeyard.export(config=project({"q": BUNDLES["strict"]}), out=tmp_path)["q"]
    bundles = {"kept": {}, "widened": {"precision": "fp32"}, "kept-too": {"tolerance": 0.5}}
    given = {"model": first.path / "model.onnx", "out": tmp_path / "out"}
    made = edgeyard.export(config=project(bundles), **given)
    assert [x.manifest.precision for x in made.values()] == ["int8", "fp32", "int8"]


def test_each_bundle_is_cached_by_itself(project, steps, tmp_path):
    edgeyard.export(config=project({"a": {}, "b": {"tolerance": 0.1}}), out=tmp_path / "out")
    assert steps()["Verifying"] == 2
    edgeyard.export(config=project({"a": {}, "b": {"tolerance": 0.2}}), out=tmp_path / "out")
    assert steps()["Verifying"] == 1


def test_a_failure_costs_the_others_nothing_and_sets_the_exit_status(project, cli, tmp_path):
    out = tmp_path / "out"
    old = edgeyard.export(config=project({"over": {}}), out=out)["over"]
    bundles = {"missing": {"model": "none.onnx"}, "over": {"tolerance": 1e-12}, "good": {}}

    outcome = cli("export", "--config", project(bundles), "-o", out)

    assert (outcome.status, str(out / "good") in outcome.out) == (1, True)
    summary = outcome.err.partition("Error: 2 of 3 bundles failed:")[2]
    assert "missing: " in summary and "over: Verification failed" in summary
    assert sorted(path.name for path in out.iterdir()) == ["good", "over"]
    assert edgeyard.Bundle.open(out / "over").manifest == old.manifest


def test_even_an_unexpected_error_spares_the_others(project, tmp_path, monkeypatch):
    def exhaust(state):
        if state.config.tolerance:
            raise MemoryError

    monkeypatch.setattr(pipeline, "STAGES", (*pipeline.STAGES, exhaust))
    with pytest.raises(edgeyard.EdgeyardError, match="large: MemoryError") as caught:
        edgeyard.export(config=project({"large": {"tolerance": 0.1}, "good": {}}), out=tmp_path)
    failure = caught.value
    assert (failure.exit_status, list(failure.failures)) == (2, ["large"])
    assert failure.bundles == {"good": edgeyard.Bundle.open(tmp_path / "good")}
