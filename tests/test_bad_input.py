"""Damaged files, odd frames, a full disk, Ctrl-C and a race for one folder."""

import errno
import json
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import edgeyard
from tests.graphs import Graph
from tests.support import contents


def write_model(path, gain=1.0, declared=None):
    g = Graph()
    x = g.input(1, 3, 8, 8, declared=declared)
    onnx.save(g.model(g.Conv(x, gain * np.eye(3)[..., None, None])), path)
    return path


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.onnx")


@pytest.fixture
def bundle(model, tmp_path):
    settings = {"task": "segmentation", "mean": (0, 0, 0), "std": (1, 1, 1)}
    return edgeyard.export(model, out=tmp_path / "b", **settings).path


def refused(outcome, words, status=2):
    assert outcome.status == status and words in outcome.err, outcome.err
    assert "Traceback" not in outcome.err and len(outcome.err.splitlines()[-1]) < 500


@pytest.mark.parametrize("share", [0, 0.5])
def test_cut_sources_leave_the_old_bundle(cli, model, bundle, tmp_path, share):
    before, checkpoint = contents(bundle), tmp_path / "best.ckpt"
    torch.save({"weight": torch.ones(999)}, checkpoint)
    for path in (model, checkpoint):
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        refused(cli("export", path, "-o", bundle), "again")
    refused(cli("eval", checkpoint, "--data", "synthetic"), "cannot be read as a checkpoint")
    assert contents(bundle) == before


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "probe.npz"])
@pytest.mark.parametrize("command", ["bench", "profile", "check"])
def test_a_cut_bundle(cli, bundle, name, command):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:50])
    refused(cli(command, *[bundle] * (1 + (command == "check"))), name)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 3}, "Upgrade edgeyard"), ({"files": {"../x": "0"}}, "damaged at files")],
)
def test_a_manifest_from_the_future_or_pointing_outside(cli, bundle, change, words):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    refused(cli("eval", bundle, "--data", "synthetic"), words)


def with_external_weights(source, path):
    path.parent.mkdir(exist_ok=True)
    (path.parent / "w").unlink(missing_ok=True)
    onnx.save(onnx.load(source), path, save_as_external_data=True, location="w", size_threshold=0)
    return path


def test_an_onnx_file_that_points_outside_its_folder(cli, model, tmp_path):
    path = with_external_weights(model, tmp_path / "in" / "m.onnx")
    (path.parent / "w").rename(tmp_path / "w")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../w"
    path.write_bytes(proto.SerializeToString())
    refused(cli("export", path, "-o", tmp_path / "b"), "cannot be read as ONNX")


def test_nan_weights_and_open_shapes(cli, tmp_path):
    export = ("export", "-o", tmp_path / "b")
    refused(cli(*export, write_model(tmp_path / "nan.onnx", np.nan)), "not finite", status=1)
    free = write_model(tmp_path / "free.onnx", declared=("n", 3, "h", "w"))
    refused(cli(*export, free), "--input x0:")
    assert cli(*export, free, "--task", "segmentation", "--size", "6x10").status == 0


def test_frames_of_every_kind_give_the_same_mask(cli, bundle, tmp_path):
    frame = np.zeros((16, 32, 3), np.uint8)
    frame[:, :16, 1], frame[:, 16:, 2] = 250, 250
    image, folder = Image.fromarray(frame), tmp_path / "frames"
    (folder / "nested").mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    image.convert("RGBA").save(folder / "alpha.PNG")
    image.convert("CMYK").save(folder / "cmyk.JPG", quality=100)
    image.rotate(90, expand=True).save(folder / "turned.jpeg", exif=turned, subsampling=0)
    image.convert("L").save(folder / "grey.png")
    Image.fromarray(frame[..., 1].astype(np.uint16) * 257).save(folder / "deep.tif")
    for stray in ("notes.txt", "Thumbs.db", "._alpha.PNG"):
        (folder / stray).write_text("not a frame")
    assert cli("run", bundle, folder, "-o", tmp_path / "out").status == 0
    masks = {path.stem: np.array(Image.open(path)) for path in (tmp_path / "out/masks").iterdir()}
    assert not masks.pop("grey").any() and not masks.pop("deep").any()  # three equal channels
    assert masks.keys() == {"alpha", "cmyk", "turned"}
    assert all(mask.tolist() == [[1] * 16 + [2] * 16] * 16 for mask in masks.values())


def test_a_bad_frame_stops_the_run_and_keeps_the_answers_before_it(cli, bundle, tmp_path):
    (folder := tmp_path / "frames").mkdir()
    for number in range(9):
        Image.new("RGB", (8, 8)).save(folder / f"{number}.png")
    (folder / "7.png").write_bytes(b"")
    refused(
        cli("run", bundle, folder, "-o", tmp_path / "out"), "7.png is damaged or is not an image"
    )
    assert len([*(tmp_path / "out" / "masks").iterdir()]) == 7


def test_a_frame_past_the_limit_is_refused_unread(cli, bundle, tmp_path):
    Image.new("1", (20000, 20000)).save(tmp_path / "huge.png")
    refused(cli("run", bundle, tmp_path / "huge.png", "-o", tmp_path / "out"), "megapixels")


def test_a_full_disk(cli, model, bundle, tmp_path, monkeypatch):
    def full(path, **arrays):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    before, names = contents(bundle), sorted(tmp_path.iterdir())
    monkeypatch.setattr(np, "savez", full)
    refused(cli("export", model, "-o", bundle), "No space left")
    assert (contents(bundle), sorted(tmp_path.iterdir())) == (before, names)


def test_a_second_export_is_refused_and_ctrl_c_loses_nothing(cli, model, bundle, tmp_path):
    before, started = contents(bundle), tmp_path / "started"
    script = f"import time\ndef build():\n    open({str(started)!r}, 'w')\n    time.sleep(99)\n"
    (tmp_path / "slow.py").write_text(script)
    command = [sys.executable, "-m", "edgeyard", "export", "slow.py:build", "-o", bundle]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        while not started.exists() and first.poll() is None:
            time.sleep(0.05)
        refused(cli("export", model, "-o", bundle), "Another export")
        first.send_signal(signal.SIGINT)
        assert b"Traceback" not in first.communicate()[1]
    assert contents(bundle) == before and not [*tmp_path.glob(".*partial")]
