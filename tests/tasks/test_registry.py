"""A task from another package: one module and one entry point, with no edit here."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgeyard
from edgeyard import EdgeyardError, InputError, VerificationError
from edgeyard.tasks import require_options, task_type
from tests.graphs import Graph
from tests.tasks.range_task import ERROR

REDS = range(5, 245, 6)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Installs the task as pip would, and returns the file that registers it."""
    record = tmp_path / "site" / "ranging-1.0.dist-info"
    record.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("range_task.py"), record.parent / "ranging.py")
    (record / "METADATA").write_text("Name: ranging\nVersion: 1.0\n")
    (entry := record / "entry_points.txt").write_text("[edgeyard.tasks]\nrange = ranging:Range\n")
    monkeypatch.syspath_prepend(record.parent)
    yield entry
    sys.modules.pop("ranging", None)


@pytest.fixture
def model(tmp_path):
    """Its distance is a frame's mean red level."""
    graph = Graph()
    red = graph.Conv(graph.input(1, 3, 8, 8), np.reshape([255.0, 0, 0], (1, 3, 1, 1)))
    built = graph.model(graph.Flatten(graph.GlobalAveragePool(red)))
    (path := tmp_path / "range.onnx").write_bytes(built.SerializeToString())
    return path


def data_set(folder, offset):
    """Frames whose labels are `offset` metres more than the model's answers."""
    folder.mkdir()
    for red in REDS:
        Image.new("RGB", (12, 10), (red, 90, 255 - red)).save(folder / f"{red:03}.png")
    rows = "".join(f"{red:03},{red + offset}\n" for red in REDS)
    (folder / "ranges.csv").write_text(f"file,metres\n{rows}")
    return folder


def test_a_new_task_is_exported_run_and_scored(package, model, cli, tmp_path):
    data, bundle = data_set(tmp_path / "data", 2), tmp_path / "bundle"
    assert cli("export", model, "--task", "range", "-o", bundle).status == 0
    assert cli("run", bundle, data, "-o", tmp_path / "out").status == 0
    rows = (tmp_path / "out" / "predictions.csv").read_text().split()
    assert rows == ["frame,metres", *(f"{red:03},{red}.0" for red in REDS)]
    scored = cli("eval", bundle, "--data", data).out
    assert "against labels" in scored and ERROR in scored and "2.00" in scored


def test_a_new_task_is_held_to_a_budget_by_its_own_score(package, model, tmp_path):
    settings = {"task": "range", "precision": "int8", "data": data_set(tmp_path / "data", 0)}
    bundle = edgeyard.export(model, out=tmp_path / "loose", max_drop=5, **settings)
    accuracy = bundle.manifest.verification.accuracy
    assert accuracy.against == "labels" and 0.01 < accuracy.drops[ERROR] < 5
    with pytest.raises(VerificationError, match="mean error"):
        edgeyard.export(model, out=tmp_path / "strict", max_drop=0.001, **settings)


def test_a_bundle_whose_task_is_not_installed_says_so(package, model, cli, tmp_path):
    bundle = edgeyard.export(model, task="range", out=tmp_path / "bundle")
    package.unlink()
    outcome = cli("run", bundle.path, data_set(tmp_path / "data", 0), "-o", tmp_path / "out")
    assert outcome.status == 2 and "The task 'range' is not installed" in outcome.err


def test_a_broken_registration_is_named_and_harms_no_other_task(package):
    package.write_text("[edgeyard.tasks]\nrange = missing:Range\ndetection = missing:Other\n")
    with pytest.raises(EdgeyardError, match="cannot be loaded from missing:Range"):
        task_type("range")
    assert task_type("detection").__name__ == "Detection"


def test_options_of_other_tasks_are_refused(package):
    require_options("detection", min_score=0.5, tokenizer=None)
    with pytest.raises(InputError, match="--min-score is for grounding and detection"):
        require_options("range", min_score=0.5)
