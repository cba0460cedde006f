"""Objects and prompts in COCO's JSON and RefCOCO's files."""

import json
import os
import pickle

import pytest

from edgeyard import InputError
from edgeyard.data.samples import Samples
from edgeyard.manifest import TaskSpec
from edgeyard.tasks import frame_task
from tests.data.folders import (
    DETECTING,
    FRAME,
    frames,
    named,
    truths,
)
from tests.tasks.test_grounding import tokenizer  # noqa: F401


@pytest.fixture
def grounding(tokenizer):  # noqa: F811
    return frame_task(TaskSpec(kind="grounding", frame=FRAME, tokens=50), lambda _: tokenizer)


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


def test_refcoco_is_read_without_running_its_pickle(tmp_path, grounding):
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
def test_inconsistent_listings_are_refused(tmp_path, grounding, change, message):
    listing(tmp_path, **change)
    with pytest.raises(InputError, match=message):
        truths(tmp_path, grounding)


def categories(*names):
    return [{"id": 7 + position, "name": name} for position, name in enumerate(names)]


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (["Buoy", "boat"], ["boat", "buoy"], [0, 1]),
        ([" life_buoy", "SailBoat"], ["sail boat", "pier", "Life buoy"], [0, 2]),
        (["buoy", "boat", "unused parent"], ["boat", "buoy"], [0, 1]),
        (["buoy", "boat"], ["0", "1"], [1, 0]),
    ],
)
def test_categories_match_whatever_the_case_and_spaces(tmp_path, names, classes, expected):
    listing(tmp_path, categories=categories(*names))
    assert truths(tmp_path, named("detection", *classes))[0]["classes"].tolist() == expected


@pytest.mark.parametrize("names", [("ship", "boat"), ("marker", "ship")])
def test_categories_never_match_named_classes_by_position(tmp_path, names):
    listing(tmp_path, categories=categories(*names))
    with pytest.raises(InputError, match=r"not the model's classes: .*ship"):
        truths(tmp_path, DETECTING)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"bbox": [0, 0, 1, 1]}, "no category_id"), ({"bbox": [3, 0, -1, 1]}, "greater than")],
)
def test_an_object_needs_a_category_and_a_size(tmp_path, fields, message):
    listing(tmp_path, annotations=[{"id": 1, "image_id": 7, **fields}])
    with pytest.raises(InputError, match=message):
        truths(tmp_path, DETECTING)


@pytest.mark.parametrize("name", ["b.png", "", "a.png\0"])
def test_an_annotated_image_that_is_missing_is_named_before_any_work(tmp_path, name):
    listing(tmp_path, images=[{"id": 7, "file_name": name}])
    with pytest.raises(InputError, match="lists images that"):
        Samples(tmp_path, DETECTING)
