"""Labelled data, as users keep it, and the synthetic scenes."""

import json
import os
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from edgeyard import InputError
from edgeyard.data.data_sets import files_of
from edgeyard.data.horizon import Horizon, horizon_mask
from edgeyard.data.labels import PALETTE
from edgeyard.data.options import DataOptions
from edgeyard.data.radar import read_radar
from edgeyard.data.samples import Samples, spread
from edgeyard.data.scenes import COLOURS, OBSTACLE, Scene
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task
from edgeyard.tasks.outputs import OutputFolder
from tests.tasks.test_grounding import tokenizer  # noqa: F401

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
    return [sample.truth for sample in Samples(path, task, DataOptions(**extras)).read(truth=True)]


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


def named(kind, *classes):
    return frame_task(TaskSpec(kind=kind, frame=FRAME, classes=classes), Path)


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


@pytest.mark.parametrize(
    ("classes", "text", "label"),
    [
        (("buoy", "sail boat"), "Sail_Boat", 1),
        (("a", "A"), "A", 1),
        (("1", "2"), "1.0", 0),
        (("1", "2"), "0", None),
        (("a", "b"), "1.000e+00", 1),
        (("a", "b"), "-1", None),
        (("crane", "Crane"), "CRANE", None),
    ],
)
def test_labels_match_one_class_or_none(tmp_path, classes, text, label):
    frames(tmp_path, "1.png")
    (tmp_path / "labels.csv").write_text(f"File Name,label\n1.png,{text}\n")
    if label is None:
        with pytest.raises(InputError, match="not one of"):
            truths(tmp_path, named("classification", *classes))
    else:
        assert truths(tmp_path, named("classification", *classes)) == [{"label": label}]


@pytest.mark.parametrize("ids", [np.uint16(IDS) + 256, np.float32(IDS) / 2, np.int32(IDS) - 1])
def test_mask_values_that_a_byte_would_change_are_refused(tmp_path, ids):
    frames(tmp_path / "images", "1.jpg")
    save(tmp_path / "masks/1.tif", ids)
    with pytest.raises(InputError, match="not all of them class ids"):
        truths(tmp_path, named("segmentation", *map(str, range(200))))


def test_masks_in_16_bit_colour_or_with_a_reordered_palette_keep_their_ids(tmp_path):
    frames(tmp_path / "images", "1.jpg", "2.jpg")
    optimised = Image.fromarray(2 - IDS)
    optimised.putpalette([2, 2, 2, 1, 1, 1, 0, 0, 0])
    save(tmp_path / "masks/1.png", optimised)
    cv2.imwrite(str(tmp_path / "masks/2.png"), np.dstack([np.uint16(IDS)] * 3))
    assert [truth["mask"].tolist() for truth in truths(tmp_path, SEGMENTING)] == [IDS.tolist()] * 2


@pytest.mark.parametrize("form", [Image.fromarray, with_palette])
def test_a_mask_is_turned_upright_as_its_frame_is(tmp_path, form):
    frames(tmp_path / "images", "1.jpg")
    exif, sideways = Image.Exif(), form(np.rot90(IDS))
    exif[0x0112] = 6
    save(tmp_path / "masks/1.png", sideways)
    with pytest.raises(InputError, match="Turn the mask"):
        truths(tmp_path, SEGMENTING)
    sideways.save(tmp_path / "masks/1.png", exif=exif)
    assert truths(tmp_path, SEGMENTING)[0]["mask"].tolist() == IDS.tolist()


@pytest.mark.parametrize(
    ("roll", "pitch"), [(0, 0), (60, 0), (-89, 5), (100, 0), (0, 60), (0, -60)]
)
def test_a_horizon_may_be_sharply_rolled_or_out_of_view(tmp_path, roll, pitch):
    mask = horizon_mask((48, 64), roll, pitch, (60, 60, 32, 24))
    save(tmp_path / "1.png", mask)
    assert np.array_equal(Horizon().reader(tmp_path, DataOptions(), None)("1", (48, 64)), mask)


BELOW = horizon_mask((48, 64), 10, 5, (60, 60, 32, 24)) * 255


@pytest.mark.parametrize("given", [".", "1.png", "imu_mapping.txt"])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (255 - BELOW, "upside down"),
        (np.dstack([BELOW * 0, BELOW]), "transparent"),
        (BELOW.T, "Turn the mask"),
    ],
)
def test_horizon_masks_that_would_mislead_are_refused(tmp_path, given, mask, message):
    save(tmp_path / "1.png", mask)
    (tmp_path / "imu_mapping.txt").write_text("frames/1.jpg 1.png\n")
    with pytest.raises(InputError, match=message):
        Horizon().reader(tmp_path / given, DataOptions(), None)("1", (48, 64))


@pytest.mark.parametrize(
    ("text", "message"),
    [("1.png", "line 1 is not"), ("1.png a\n1.png b", "second mask"), ("1.png a", "not exist")],
)
def test_unclear_lines_in_a_horizon_listing_are_refused(tmp_path, text, message):
    (tmp_path / "imu_mapping.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        Horizon().reader(tmp_path / "imu_mapping.txt", DataOptions(), None)("1", (3, 4))


@pytest.fixture
def with_radar(tokenizer):  # noqa: F811
    spec = TaskSpec(kind="grounding", frame=FRAME, tokens=50, radar=True)
    return frame_task(spec, lambda _: tokenizer)


def radar_ranges(folder, with_radar, column, *names):
    frames(folder, "001.png", "002.png", "003.png")
    rows = [f"{name},1,1,{metres},0,9" for metres, name in enumerate(names)]
    (folder / "all.csv").write_text("\n".join([f"{column},u,v,range,doppler,power", *rows]))
    samples = Samples(folder, with_radar, DataOptions(radar=folder / "all.csv", prompt="x"))
    return [inputs["radar"][:, 2].tolist() for _, inputs in samples]


@pytest.mark.parametrize("column", ["frame", "Frame ID", "filename"])
def test_one_radar_table_is_split_by_frame(tmp_path, with_radar, caplog, column):
    assert radar_ranges(tmp_path, with_radar, column, "1", "003.png", "1.0") == [[0, 2], [], [1]]
    assert "no returns for 1 of 3 frames" in caplog.text
    with pytest.raises(InputError, match="returns of 2 frames"):
        read_radar(tmp_path / "all.csv")


@pytest.mark.parametrize(
    ("names", "message"), [(("a", "b"), "is for the frames a, b"), (("1", ""), "names no frame")]
)
def test_radar_for_other_frames_is_refused(tmp_path, with_radar, names, message):
    with pytest.raises(InputError, match=message):
        radar_ranges(tmp_path, with_radar, "frame", *names)


def test_frames_that_are_left_out_are_named(tmp_path, caplog):
    frames(tmp_path, *(f"{n}.png" for n in range(9)))
    (tmp_path / "frames").mkdir()
    assert Samples(tmp_path, CLASSIFYING).count == 9 and not caplog.text
    frames(tmp_path / "frames", "a.png")
    (tmp_path / "frames/b.heic").touch()
    assert Samples(tmp_path, CLASSIFYING).count == 1
    assert "skipping 10 other files: 0.png" in caplog.text


@pytest.mark.parametrize("name", ["b.png", "", "a.png\0"])
def test_an_annotated_image_that_is_missing_is_named_before_any_work(tmp_path, name):
    listing(tmp_path, images=[{"id": 7, "file_name": name}])
    with pytest.raises(InputError, match="lists images that"):
        Samples(tmp_path, DETECTING)


def test_labels_beside_the_frames_folder_are_found_from_it(tmp_path):
    frames(tmp_path / "images", "1.png")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,b\n")
    assert (
        truths(tmp_path / "images", CLASSIFYING) == truths(tmp_path, CLASSIFYING) == [{"label": 1}]
    )
