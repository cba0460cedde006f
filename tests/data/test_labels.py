"""Masks and labels.csv, as users keep them."""

import cv2
import numpy as np
import pytest
from PIL import Image

from edgeyard import InputError
from edgeyard.data.labels import PALETTE
from edgeyard.data.samples import Samples
from edgeyard.tasks.outputs import OutputFolder
from tests.data.folders import CLASSIFYING, IDS, SEGMENTING, frames, named, save, truths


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
def test_masks_that_do_not_fit_are_refused(tmp_path, mask, name, message):
    frames(tmp_path / "images", "1.jpg")
    save(tmp_path / "masks" / f"{name}.png", mask)
    with pytest.raises(InputError, match=message):
        truths(tmp_path, SEGMENTING)


@pytest.mark.parametrize(
    "text",
    ["file,label\n01.png,1\n02.png,0\n", "\ufeffClass;Filename\r\nb;1\r\na;x\\02.png\r\n;\r\n"],
)
def test_labels_csv_takes_names_or_indices_in_any_dialect(tmp_path, text):
    frames(tmp_path, "01.png", "02.png")
    (tmp_path / "labels.csv").write_text(text, "utf-8")
    assert truths(tmp_path, CLASSIFYING) == [{"label": 1}, {"label": 0}]


@pytest.mark.parametrize(
    ("rows", "message"), [("1,2", "not one of"), ("1,a\n1,b", "second label"), ("2,a", "no row")]
)
def test_unknown_double_or_missing_labels_are_refused(tmp_path, rows, message):
    frames(tmp_path, "1.png")
    (tmp_path / "labels.csv").write_text(f"file,label\n{rows}\n")
    with pytest.raises(InputError, match=message):
        truths(tmp_path, CLASSIFYING)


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


def test_labels_beside_the_frames_folder_are_found_from_it(tmp_path):
    frames(tmp_path / "images", "1.png")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,b\n")
    assert (
        truths(tmp_path / "images", CLASSIFYING) == truths(tmp_path, CLASSIFYING) == [{"label": 1}]
    )
