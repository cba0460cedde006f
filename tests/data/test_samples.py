"""Which files become samples."""

from edgeyard.data.samples import Samples, spread
from tests.data.folders import CLASSIFYING, frames


def test_spread_reaches_the_end():
    assert spread(range(15), 8) == [0, 1, 3, 5, 7, 9, 11, 13]


def test_frames_that_are_left_out_are_named(tmp_path, caplog):
    frames(tmp_path, *(f"{n}.png" for n in range(9)))
    (tmp_path / "frames").mkdir()
    assert Samples(tmp_path, CLASSIFYING).count == 9 and not caplog.text
    frames(tmp_path / "frames", "a.png")
    (tmp_path / "frames/b.heic").touch()
    assert Samples(tmp_path, CLASSIFYING).count == 1
    assert "skipping 10 other files: 0.png" in caplog.text
