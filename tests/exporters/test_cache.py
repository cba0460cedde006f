"""When an export is reused from the cache."""

import shutil

import numpy as np
import pytest

import edgeyard
from edgeyard.exporters import cache as reuse
from tests import tiny
from tests.support import run
from tests.test_bad_input import with_external_weights, write_model


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path / "cache"))
    (tmp_path / "m.onnx").write_bytes(tiny.graph())
    return tmp_path / "m.onnx"


def test_a_cached_manifest_that_has_changed_is_not_reused(source, tmp_path):
    first = edgeyard.export(source, out=tmp_path / "b").manifest
    (cached,) = (tmp_path / "cache/exports").glob("*/manifest.json")
    cached.write_text(cached.read_text().replace('"opset": 1', '"opset": 9'))
    assert edgeyard.export(source, out=tmp_path / "b").manifest.opset == first.opset


@pytest.mark.parametrize("option", ["data", "horizon"])
def test_the_cache_key_covers_all_that_export_reads(source, tmp_path, monkeypatch, option):
    keys = []
    monkeypatch.setattr(reuse, "restore", lambda key, out: keys.append(key) or "a bundle")
    data, mask = tmp_path / "data", tmp_path / "far/away/mask.png"
    for path in (mask, deep := data / "frames/a/b/1.png"):
        path.parent.mkdir(parents=True)
        path.touch()
    (data / "frames/loop").symlink_to(data)
    (data / "imu_mapping.txt").write_text("1.png ../far/away/mask.png\n")
    given = {"data": data} if option == "data" else {"horizon": data / "imu_mapping.txt"}

    def is_new(**more):
        edgeyard.export(source, out=tmp_path / "b", **given, **more)
        return keys[-1] not in keys[:-1]

    assert is_new() and not is_new()
    mask.write_text("new")
    assert is_new()
    deep.write_text("new")
    assert is_new() == (option == "data")
    assert is_new(inputs={"a": (1,), "b": (2,)}) and is_new(inputs={"b": (2,), "a": (1,)})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert is_new()


def test_an_unchanged_export_is_reused_and_any_change_is_not(cli, tmp_path):
    model = write_model(tmp_path / "model.onnx")
    path, data = with_external_weights(model, tmp_path / "in" / "m.onnx"), tmp_path / "data"
    data.mkdir()
    x = np.ones((1, 3, 8, 8), np.float32)
    np.save(data / "0.npy", x)

    def reused(*more):
        outcome = cli("export", path, "-o", tmp_path / "b", "--data", data, *more)
        assert outcome.status == 0
        return "reused" in outcome.err

    assert [reused(), reused(), reused("--no-cache")] == [False, True, False]
    assert not reused("--target", "openvino")
    np.save(data / "0.npy", 2 * x)
    assert not reused()
    shutil.rmtree(tmp_path / "b")
    assert reused()
    with_external_weights(write_model(model, gain=3.0), path)  # only the weights' file differs
    assert not reused()
    assert next(iter(run(edgeyard.Bundle.open(tmp_path / "b"), x0=x).values())).max() == 3
