"""Training, and scoring what it made."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image

import edgeyard
from edgeyard import InputError
from edgeyard.storage import folders
from tests.tasks.test_grounding import SMALL, tokenizer  # noqa: F401

TINY = {"backbone": "timm/test_resnet", "mixer": "C", "enricher": ""}
QUICK = {"pretrained": "none", "optimizer": "adamw", "workers": 0, "batch_size": 8}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    settings = {"options": TINY, "size": (64, 64), "epochs": 2, "lr": 3e-3, **QUICK}
    return edgeyard.train("ewasr_resnet18_imu", data="synthetic:128", out=out, **settings)


def test_it_learns_and_its_bundle_scores_the_same(trained, cli, tmp_path):
    assert cli("export", trained, "-o", tmp_path / "b").status == 0
    saved = tmp_path / "scores.json"
    outcome = cli("eval", trained, tmp_path / "b", "--data", "synthetic:20", "--json", saved)
    assert "20 samples of synthetic scenes" in outcome.out and "obstacle F1" in outcome.out
    checkpoint, bundle = json.loads(saved.read_text())["results"]
    assert checkpoint["scores"]["mIoU"] > 0.6
    assert bundle["scores"] == pytest.approx(checkpoint["scores"], abs=1e-3)
    assert bundle["objects_lost"] == 0


def test_an_earlier_run_is_never_overwritten(trained):
    with pytest.raises(InputError, match="Add --resume"):
        edgeyard.train("ewasr_resnet18_imu", data="synthetic", out=trained.parent)
    other = {"options": TINY, "size": (96, 96), "resume": True, **QUICK}
    with pytest.raises(InputError, match="another model, size or classes"):
        edgeyard.train("ewasr_resnet18_imu", data="synthetic", out=trained.parent, **other)


def test_resuming_in_a_moved_folder_keeps_the_best_and_never_saves_in_place(
    trained, tmp_path, monkeypatch
):
    out = shutil.copytree(trained.parent, tmp_path / "moved")
    state = torch.load(out / "last.ckpt")
    for callback in state["callbacks"].values():
        if callback.get("monitor"):  # a loss that no further epoch can beat
            callback["best_model_score"] = callback["kth_value"] = torch.tensor(-1.0)
    torch.save(state, out / "last.ckpt")
    before = {name: (out / name).read_bytes() for name in ("best.ckpt", "last.ckpt")}
    settings = {"options": TINY, "size": (64, 64), "epochs": 3, "resume": True, **QUICK}

    def resume():
        edgeyard.train("ewasr_resnet18_imu", data="synthetic:16", out=out, **settings)
        return {name: (out / name).read_bytes() for name in before}

    with folders.locked(out, "test"), pytest.raises(InputError, match="Another training run"):
        resume()
    # The old file stays whole under a second name only if the new one is renamed over it.
    os.link(out / "last.ckpt", tmp_path / "old.ckpt")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as another_file_system:
        monkeypatch.setattr(tempfile, "tempdir", another_file_system)
        after = resume()
    assert (tmp_path / "old.ckpt").read_bytes() == before["last.ckpt"] != after["last.ckpt"]
    assert after["best.ckpt"] == before["best.ckpt"]


def test_nanomvg_carries_its_tokenizer_and_keeps_frozen_parts(tokenizer, tmp_path):  # noqa: F811
    common = {"data": "synthetic:16", "epochs": 1, "precision": "bf16", **QUICK}
    first = edgeyard.train(
        "nanomvg_s", out=tmp_path / "1", options=SMALL, tokenizer=tokenizer, **common
    )
    second = edgeyard.train(first, out=tmp_path / "2", freeze=["text_encoder"], **common)
    before, after = (edgeyard.create_model(path).state_dict() for path in (first, second))
    changed = {key.partition(".")[0] for key in before if not before[key].equal(after[key])}
    assert "fusion" in changed and "text_encoder" not in changed
    bundle = edgeyard.export(second, out=tmp_path / "b")
    assert bundle.file("tokenizer.json").read_bytes() == tokenizer.read_bytes()
    checkpoint, deployed = edgeyard.evaluate(second, bundle, data="synthetic:6").results
    assert set(checkpoint.scores) == {"AP50", "AP50-95", "AR50-95", "mIoU"}
    assert deployed.scores == pytest.approx(checkpoint.scores, abs=1e-3)


def test_two_processes_train_and_resume(tmp_path):
    rows = ["file,label"]
    for number in range(40):
        colour = np.roll([220, 30, 30], number % 2)
        Image.fromarray(np.full((32, 32, 3), colour, np.uint8)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{('red', 'green')[number % 2]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    out = tmp_path / "run"
    command = [sys.executable, "-m", "edgeyard", "train", "timm/test_resnet", "--data", tmp_path]
    command += ["-o", out, "--classes", "red,green", "--size", "32", "--pretrained", "none"]
    command += ["--devices", "2", "--accelerator", "cpu", "--batch-size", "6", "--lr", "0.01"]
    for epochs, more in ((2, []), (8, ["--resume"])):
        done = subprocess.run([*command, "--epochs", str(epochs), *more], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        assert done.stdout.count(b"Wrote") == 1
        # 36 samples in two shares of three batches.
        assert torch.load(out / "last.ckpt")["global_step"] == 3 * epochs
    assert b"Epoch 3" in done.stderr and b"Epoch 2" not in done.stderr
    assert edgeyard.evaluate(out / "best.ckpt", data=tmp_path).results[0].scores["top-1"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net.py:build"], "trains its built-in models"),
        (["timm/test_resnet", "--pretrained", "none"], "your own --data"),
        (["ewasr_resnet18", "--epochs", "0"], "--epochs cannot be"),
        (["wasr_resnet18_imu", "--pretrained", "none", "--freeze", "x"], "no part x"),
    ],
)
def test_bad_options_are_refused(cli, tmp_path, arguments, message):
    outcome = cli("train", *arguments, "--data", "synthetic", "-o", tmp_path)
    assert outcome.status == 2 and message in outcome.err
