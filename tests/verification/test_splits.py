"""Splitting samples between calibration and testing."""

from pathlib import Path

import numpy as np
from PIL import Image

from edgeyard.data.options import DataOptions
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task
from edgeyard.verification.splits import split
from tests.graphs import Graph


def test_a_sequence_is_split_into_stretches(tmp_path):
    wide = np.array(
        Image.fromarray(Graph().random.randint(0, 256, (4, 12, 3), np.uint8)).resize((120, 32))
    )
    for number in range(40):
        Image.fromarray(wide[:, number : number + 32]).save(tmp_path / f"{number:02d}.png")
    task = frame_task(TaskSpec(kind="classification", frame=FrameSpec(size=(8, 8))), Path)
    calibration, tested = split(tmp_path, None, task, DataOptions(), hold_out=True)
    assert sorted(calibration.indices) == [*range(10), *range(20, 30)]
    assert sorted(tested.indices) == [*range(10, 20), *range(30, 40)]
