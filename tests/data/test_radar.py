"""Radar returns, split by frame."""

import pytest

from edgeyard import InputError
from edgeyard.data.options import DataOptions
from edgeyard.data.radar import read_radar
from edgeyard.data.samples import Samples
from edgeyard.manifest import TaskSpec
from edgeyard.tasks import frame_task
from tests.data.folders import FRAME, frames
from tests.tasks.test_grounding import tokenizer  # noqa: F401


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
