"""The folder that `edgeyard run` writes, and answers that are no answers."""

import csv
import json
import os
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from PIL import Image

import edgeyard
from edgeyard.data.run_record import is_from_a_run
from edgeyard.tasks.outputs import OutputFolder
from tests.graphs import Graph
from tests.storage.test_replacing import with_mounts
from tests.support import contents

OLD_RECORD = '{"format": "edgeyard-run", "target": "onnxruntime", "note": ""}'
NOT_UTF8 = os.fsdecode(b"caf\xe9")


def export(out, task="segmentation", fit="stretch"):
    """The strongest colour is the class."""
    g = Graph()
    y = g.Conv(g.input(1, 3, 8, 8), np.eye(3)[..., None, None])
    y = g.Flatten(g.GlobalAveragePool(y)) if task == "classification" else y
    onnx.save(g.model(y), out.with_suffix(".onnx"))
    settings = {"mean": (0, 0, 0), "std": (1, 1, 1), "classes": ("obstacle", "water", "sky")}
    return edgeyard.export(out.with_suffix(".onnx"), out=out, task=task, fit=fit, **settings).path


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return export(tmp_path_factory.mktemp("outputs") / "b")


@pytest.fixture(scope="module")
def classifier(bundle):
    return export(bundle.with_name("classifier"), "classification")


def frames(folder, names="abc", colour="blue"):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (9, 7), colour).save(folder / f"{name}.png")
    return folder


def video(path, count=3, side=16):
    with path.open("wb") as file, av.open(file, "w", format="avi") as container:
        stream = container.add_stream("mpeg4", 10, width=side, height=side)
        for seed in range(count):
            picture = np.random.RandomState(seed).randint(0, 256, (side, side, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode(None))
    return path


def decoded(path):
    with path.open("rb") as file, av.open(file) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def names(folder):
    return sorted(map(str, contents(folder)))


def test_a_second_run_leaves_only_its_own_answers_and_the_users_files(
    cli, bundle, classifier, tmp_path
):
    out = tmp_path / "out"
    assert cli("run", bundle, frames(tmp_path / "long"), "-o", out).status == 0
    (out / "masks/notes.txt").write_text("mine")
    assert cli("run", bundle, frames(tmp_path / "short", "b", "green"), "-o", out).status == 0
    assert names(out) == ["masks/b.png", "masks/notes.txt", "overlays/b.jpg", "run.json"]
    assert np.asarray(Image.open(out / "masks/b.png")).max() == 1
    record = json.loads((out / "run.json").read_text())
    assert list(record["files"]) == ["masks/b.png", "overlays/b.jpg"]
    assert record["bundle_id"] == edgeyard.Bundle.open(bundle).manifest.id
    assert cli("run", classifier, tmp_path / "short", "-o", out).status == 0
    assert names(out) == ["masks/notes.txt", "predictions.csv", "run.json"]


def test_a_failed_run_replaces_nothing(cli, bundle, tmp_path):
    out, second = tmp_path / "out", frames(tmp_path / "second", colour="green")
    (second / "c.png").write_bytes(b"")
    assert cli("run", bundle, second, "-o", out).status == 2
    assert json.loads((out / "run.json").read_text())["complete"] is False
    assert cli("run", bundle, frames(tmp_path / "first"), "-o", out).status == 0
    before = contents(tmp_path)
    assert (cli("run", bundle, second, "-o", out).status, contents(tmp_path)) == (2, before)


def test_a_failed_camera_run_is_kept_beside_the_earlier_one(tmp_path):
    mask = np.zeros((2, 2), np.uint8)
    with OutputFolder(tmp_path, {}, "", None, live=True) as folder:
        folder.save_mask("first", mask)
    with pytest.raises(EOFError), OutputFolder(tmp_path, {}, "", None, live=True) as folder:
        folder.save_mask("second", mask)
        raise EOFError
    assert (tmp_path / "masks/first.png").exists()
    assert len([*tmp_path.glob("unfinished-*/masks/second.png")]) == 1


@pytest.mark.parametrize("label", ["a.png", "am.png"])
@pytest.mark.parametrize("earlier", ["classifier", "segmenter", "version 1"])
def test_labels_that_came_after_a_run_are_labels(cli, bundle, classifier, tmp_path, earlier, label):
    frames(tmp_path / "images", "a")
    if earlier == "version 1":
        (tmp_path / "run.json").write_text(OLD_RECORD)
    else:
        model = classifier if earlier == "classifier" else bundle
        assert cli("run", model, tmp_path, "-o", tmp_path).status == 0
        (tmp_path / "masks/a.png").unlink(missing_ok=True)
    (tmp_path / "masks").mkdir(exist_ok=True)
    Image.new("L", (9, 7), 1).save(tmp_path / "masks" / label)
    before = contents(tmp_path)
    assert (cli("run", bundle, tmp_path, "-o", tmp_path).status, contents(tmp_path)) == (2, before)
    assert edgeyard.evaluate(bundle, data=tmp_path).results[0].scores["mIoU"] == 0


def test_a_corrected_mask_is_neither_replaced_nor_mixed_with_predictions(cli, bundle, tmp_path):
    command = ("run", bundle, frames(tmp_path / "images"), "-o", tmp_path)
    assert cli(*command).status == 0 and is_from_a_run(tmp_path / "masks")
    Image.new("L", (9, 7), 1).save(tmp_path / "masks/b.png")
    before = contents(tmp_path)
    assert (cli(*command).status, contents(tmp_path)) == (2, before)
    with pytest.raises(edgeyard.InputError, match="both predictions and other masks"):
        is_from_a_run(tmp_path / "masks")
    (tmp_path / "run.json").write_text(OLD_RECORD)
    with pytest.raises(edgeyard.InputError, match="may hold predictions"):
        is_from_a_run(tmp_path / "masks")


def test_another_programs_record_stays(cli, bundle, tmp_path):
    (tmp_path / "run.json").write_text('{"about": "edgeyard-run"}')
    before = contents(frames(tmp_path))
    assert (cli("run", bundle, tmp_path, "-o", tmp_path).status, contents(tmp_path)) == (2, before)


def test_one_bundles_mods_sequences_add_up(cli, bundle, tmp_path):
    def sequences_after(model, name):
        source = frames(tmp_path / name / "frames", "a")
        assert cli("run", model, source, "-o", tmp_path / "out", "--mods").status == 0
        return sorted(path.parent.name for path in tmp_path.glob("out/mods/*/a.png"))

    assert [sequences_after(bundle, name) for name in "xy"] == [["x"], ["x", "y"]]
    assert sequences_after(export(tmp_path / "other", fit="letterbox"), "z") == ["z"]


def test_names_with_a_colon_or_that_are_not_utf8(cli, bundle, classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out in ("run-12:30", NOT_UTF8):
        assert cli("run", bundle, video(tmp_path / "trip.avi"), "-o", out).status == 0
        assert len(decoded(Path(out, "overlay.mp4"))) == 3
    source = frames(tmp_path / "frames", [NOT_UTF8])
    assert [cli("run", model, source, "-o", "out").status for model in (bundle, classifier)] == [
        0,
        0,
    ]
    (row,) = csv.DictReader(Path("out/predictions.csv").read_text("utf-8").splitlines())
    assert (row["frame"], names(tmp_path / "out")) == (r"caf\xe9", ["predictions.csv", "run.json"])


@pytest.mark.parametrize(
    ("shape", "fps"), [((33, 51), 30000 / 1001), ((1, 1), 0.2), ((3, 9000), 120000 / 1001)]
)
def test_a_video_takes_odd_sizes_and_a_change_of_size(tmp_path, shape, fps):
    with OutputFolder(tmp_path, {}, "", fps) as folder:
        for size in (shape, (20, 20), shape):
            folder.save_overlay("", np.full((*size, 3), (200, 100, 30), np.uint8))
    pictures = np.array(decoded(tmp_path / "overlay.mp4"), int)
    assert len(pictures) == 3 and abs(pictures - (200, 100, 30)).max() < 8
    assert pictures.shape[1:3] == shape or shape != (33, 51)


def test_a_full_disk_under_the_video_is_an_error(bundle, tmp_path):
    video(tmp_path / "trip.avi", count=8, side=512)
    script = (
        'cd "$1"; mkdir out; mount -t tmpfs -o size=300k none out\n'
        '"$0" -m edgeyard run "$2" trip.avi -o out 2> said || echo $? > status; ls -A out > left'
    )
    with_mounts(script, tmp_path, bundle)
    said, status, left = ((tmp_path / name).read_text() for name in ("said", "status", "left"))
    assert (status, left, len(said.splitlines())) == ("2\n", "", 1), said
    assert "No space left" in said


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_outputs_that_are_not_finite_are_an_error(
    cli, bundle, classifier, tmp_path, monkeypatch, task, fault
):
    model = bundle if task == "segmentation" else classifier
    with edgeyard.load(model) as runner:
        kind, infer = type(runner.backend), type(runner.backend).infer

        def faulty_on_black(backend, feeds):
            logits = infer(backend, feeds)["logits"]
            return {"logits": logits if feeds["image"].any() else np.full_like(logits, fault)}

        monkeypatch.setattr(kind, "infer", faulty_on_black)
        with pytest.raises(edgeyard.VerificationError, match="NaN"):
            runner(image=np.zeros((4, 4, 3), np.uint8))
    data = frames(frames(tmp_path / "data", "ac"), "b", "black")
    for command in (
        ("run", model, data, "-o", tmp_path / "out"),
        ("eval", model, model, "--data", data),
    ):
        done = cli(*command)
        assert (done.status, "NaN or infinity on frame b" in done.err) == (1, True)
