"""Labelled data, as users keep it, and the synthetic scenes."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgeyard import InputError
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task
from edgeyard.tasks.data_sets import files_of
from edgeyard.tasks.outputs import OutputFolder
from edgeyard.tasks.samples import Extras, Samples, spread
from edgeyard.tasks.scenes import COLOURS, OBSTACLE, Scene
from edgeyard.tasks.segmentation import PALETTE
from tests.test_grounding import tokenizer  # noqa: F401

FRAME = FrameSpec(size=(96, 128))
SEGMENTING = frame_task(
    TaskSpec(kind="segmentation", frame=FRAME, classes=("obstacle", "water", "sky")), Path
)
CLASSIFYING = frame_task(TaskSpec(kind="classification", frame=FRAME, classes=("a", "b")), Path)
DETECTING = frame_task(TaskSpec(kind="detection", frame=FRAME, classes=("boat", "buoy")), Path)
IDS = np.uint8([[0, 1, 2, 2]] * 3)


@pytest.fixture
def grounding(tokenizer):  # noqa: F811
    return frame_task(TaskSpec(kind="grounding", frame=FRAME, tokens=50), lambda _: tokenizer)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)


def frames(folder, *names):
    for name in names:
        save(folder / name, np.zeros((3, 4, 3), np.uint8))


def truths(path, task, **extras):
    return [sample.truth for sample in Samples(path, task, Extras(**extras)).read(truth=True)]


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(PALETTE[::-1].tobytes())
    return image


@pytest.mark.parametrize(
    "form",
    [np.asarray, with_palette, lambda x: PALETTE[x], lambda x: np.dstack([x] * 3), np.uint16],
)
def test_masks_in_any_form_give_the_same_ids(tmp_path, form):
    frames(tmp_path / "images", "1.jpg")
    save(tmp_path / "masks" / "1m.png", form(IDS))
    assert truths(tmp_path, SEGMENTING)[0]["mask"].tolist() == IDS.tolist()


def test_a_runs_own_masks_are_never_taken_for_labels(tmp_path):
    frames(tmp_path / "images", "1.jpg")
    with OutputFolder(tmp_path, {}, "", None) as folder:
        folder.save_mask("1", IDS)
    assert not Samples(tmp_path, SEGMENTING).labelled


def test_mastr_by_its_yaml_and_its_ignore_label(tmp_path):
    frames(tmp_path / "a", "1.jpg")
    save(tmp_path / "b" / "1m.png", IDS * 2 % 6 // 4 * 4)
    (tmp_path / "set.yaml").write_text("image_dir: a\nmask_dir: b\n")
    assert truths(tmp_path / "set.yaml", SEGMENTING)[0]["mask"][0].tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [(IDS + 5, "1", "values 5, 6, 7"), (IDS[:2], "1", "one size"), (IDS, "2", "no mask for '1'")],
)
def test_bad_masks(tmp_path, mask, name, message):
    frames(tmp_path / "images", "1.jpg")
    save(tmp_path / "masks" / f"{name}.png", mask)
    with pytest.raises(InputError, match=message):
        truths(tmp_path, SEGMENTING)


@pytest.mark.parametrize(
    "text",
    ["file,label\n01.png,1\n02.png,0\n", "\ufeffClass;Filename\r\nb;1\r\na;x\\02.png\r\n;\r\n"],
)
def test_labels_csv(tmp_path, text):
    frames(tmp_path, "01.png", "02.png")
    (tmp_path / "labels.csv").write_text(text, "utf-8")
    assert truths(tmp_path, CLASSIFYING) == [{"label": 1}, {"label": 0}]


@pytest.mark.parametrize(
    ("rows", "message"), [("1,2", "not one of"), ("1,a\n1,b", "second label"), ("2,a", "no row")]
)
def test_bad_labels(tmp_path, rows, message):
    frames(tmp_path, "1.png")
    (tmp_path / "labels.csv").write_text(f"file,label\n{rows}\n")
    with pytest.raises(InputError, match=message):
        truths(tmp_path, CLASSIFYING)


def listing(folder, name="annotations.json", **more):
    frames(folder / "images", "a.png")
    shapes = {"size": [3, 4], "counts": [3, 3, 6]}, [[2, 0, 4, 0, 4, 2, 2, 2]]
    objects = [
        {"id": n, "image_id": 7, "category_id": 9 - n, "bbox": [n, 0, 1, 3], "segmentation": shape}
        for n, shape in enumerate(shapes, 1)
    ]
    fields = {
        "images": [{"id": 7, "file_name": "a.png", "height": 3, "width": 4}],
        "annotations": objects,
        "categories": [{"id": 7, "name": "buoy"}, {"id": 8, "name": "boat"}],
    }
    (folder / name).write_text(json.dumps(fields | more))


def test_prompts_in_cocos_json(tmp_path, grounding):
    listing(tmp_path, prompts=[{"image_id": 7, "text": "both", "annotation_ids": [1, 2]}])
    (sample,) = Samples(tmp_path, grounding).read(truth=True)
    assert sample.inputs["prompt"] == "both"
    assert sample.truth["boxes"].tolist() == [[1, 0, 2, 3], [2, 0, 3, 3]]
    assert sample.truth["mask"].tolist() == [[0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 0, 0]]


def test_categories_are_matched_by_name(tmp_path):
    listing(tmp_path)
    assert truths(tmp_path / "annotations.json", DETECTING)[0]["classes"].tolist() == [0, 1]


def test_refcoco(tmp_path, grounding):
    listing(tmp_path, "instances.json")
    references = [
        {"image_id": 7, "ann_id": n, "split": split, "sentences": [{"sent": "x"}, {"sent": "y"}]}
        for n, split in ((1, "train"), (2, "testA"))
    ]
    (tmp_path / "refs(unc).p").write_bytes(pickle.dumps(references, 0))
    assert [truth["boxes"][0, 0] for truth in truths(tmp_path, grounding, split="testA")] == [2, 2]
    with pytest.raises(InputError, match="no split 'val'. It has testA, train"):  # noqa: RUF043
        truths(tmp_path, grounding, split="val")
    (tmp_path / "refs(unc).p").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match="names code to run"):
        truths(tmp_path, grounding)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": [{"image_id": 7, "text": "x", "annotation_ids": [5]}]}, "the id 5"),
        ({"images": 3}, "not COCO's JSON"),
        ({}, "no prompts"),
    ],
)
def test_bad_listings(tmp_path, grounding, change, message):
    listing(tmp_path, **change)
    with pytest.raises(InputError, match=message):
        truths(tmp_path, grounding)


def test_spread_reaches_the_end():
    assert spread(range(15), 8) == [0, 1, 3, 5, 7, 9, 11, 13]


@pytest.mark.parametrize("seed", range(20))
def test_a_scenes_labels_are_exact(seed):
    height, width = np.random.RandomState(seed).randint(32, 200, 2)
    scene = Scene(np.random.RandomState(seed), height, width)
    assert scene.things and scene.image.shape == (height, width, 3)
    for thing in scene.things:
        assert (scene.mask[thing.window][thing.covered] == OBSTACLE).all()
        assert thing.covered.any(0).all() and thing.covered.any(1).all()  # the box is tight
        u, v, metres = scene.radar[scene.radar[:, 4] > 10, :3].T
        left, top, right, bottom = thing.box
        inside = (u > left) & (u < right) & (v > top) & (v < bottom)
        assert np.median(metres[inside]) == pytest.approx(thing.metres, abs=1)


def test_a_prompt_means_exactly_what_it_says(grounding):
    samples = Samples(Path("synthetic:60:3"), grounding, purpose="train")
    for index, sample in enumerate(samples.read()):
        words = sample.inputs["prompt"].split()
        meant = [
            list(thing.box)
            for thing in Scene(np.random.RandomState([3, 0, index]), *FRAME.size).things
            if {thing.kind, f"{thing.kind}s"} & set(words)
            and not (COLOURS.keys() - {thing.colour}) & set(words)
            and ("than" not in words or (thing.metres < int(words[3])) == ("closer" in words))
        ]
        assert meant and sample.truth["boxes"].tolist() == meant


def test_scenes_repeat_for_a_seed_and_differ_by_purpose():
    def first(name, purpose):
        return next(Samples(Path(name), SEGMENTING, purpose=purpose).read()).inputs["image"]

    assert np.array_equal(first("synthetic", "train"), first("synthetic:5", "train"))
    assert not np.array_equal(first("synthetic", "train"), first("synthetic", "evaluate"))
    assert not np.array_equal(first("synthetic", "train"), first("synthetic:5:1", "train"))
    with pytest.raises(InputError, match="your own --data"):
        Samples(Path("synthetic"), CLASSIFYING)


@pytest.mark.parametrize(
    "given", ["set", "set/frames", "set/frames/1.png", "set/imu_mapping.txt", "set.yaml"]
)
def test_masks_behind_a_listing_are_among_the_files_read(tmp_path, given):
    frames(tmp_path / "set/frames", "1.png")
    frames(tmp_path / "far/away", "m 1.png")
    (tmp_path / "set/imu_mapping.txt").write_text('frames/1.png "..\\far\\away\\m 1.png"\n')
    (tmp_path / "set.yaml").write_text("image_dir: set/frames\nimu_dir: set/imu_mapping.txt\n")
    assert tmp_path / "far/away/m 1.png" in [path.resolve() for path in files_of(tmp_path / given)]
