"""Horizon masks, and the listings that name them."""

import numpy as np
import pytest

from edgeyard import InputError
from edgeyard.data.data_sets import files_of
from edgeyard.data.horizon import Horizon, horizon_mask
from edgeyard.data.options import DataOptions
from tests.data.folders import frames, save


@pytest.mark.parametrize(
    "given", ["set", "set/frames", "set/frames/1.png", "set/imu_mapping.txt", "set.yaml"]
)
def test_masks_behind_a_listing_are_among_the_files_read(tmp_path, given):
    frames(tmp_path / "set/frames", "1.png")
    frames(tmp_path / "far/away", "m 1.png")
    (tmp_path / "set/imu_mapping.txt").write_text('frames/1.png "..\\far\\away\\m 1.png"\n')
    (tmp_path / "set.yaml").write_text("image_dir: set/frames\nimu_dir: set/imu_mapping.txt\n")
    assert tmp_path / "far/away/m 1.png" in [path.resolve() for path in files_of(tmp_path / given)]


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
