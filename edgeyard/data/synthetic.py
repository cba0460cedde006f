"""`--data synthetic[:COUNT[:SEED]]`: generated scenes as labelled samples."""

import re
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from edgeyard.data.labels import Labels
from edgeyard.data.scenes import Scene
from edgeyard.errors import InputError
from edgeyard.manifest import FrameSpec

Purpose = Literal["train", "validate", "calibrate", "hold out", "evaluate"]
MOST_SCENES = 1_000_000
_COUNTS = {"train": 4000, "validate": 64, "calibrate": 64, "hold out": 100, "evaluate": 200}
_SMALLEST_SIDE = 32


class SyntheticScenes:
    """Scenes at the model's input size. No two purposes share a scene."""

    def __init__(
        self, path: Path, frame: FrameSpec | None, labels: Labels, purpose: Purpose
    ) -> None:
        match = re.fullmatch(r"synthetic(?::(\d{1,9})(?::(\d{1,9}))?)?", str(path))
        count = int(match[1] or _COUNTS[purpose]) if match else 0
        if not match or not 0 < count <= MOST_SCENES:
            raise InputError(f"Write synthetic:COUNT:SEED, with up to {MOST_SCENES:,} scenes.")
        if frame is None or labels.scene_classes != len(labels.classes):
            raise InputError(
                "Synthetic scenes serve grounding, segmentation into obstacle, water and sky, and "
                "detection of boat and buoy. Give this model your own --data."
            )
        if min(frame.size) < _SMALLEST_SIDE:
            raise InputError(f"Synthetic scenes need a --size of {_SMALLEST_SIDE} or more.")
        if purpose in ("validate", "hold out"):  # COUNT is the size of the set that these check
            count = min(count, _COUNTS[purpose]) if purpose == "validate" else _COUNTS[purpose]
        self.count, self._size = count, frame.size
        self._seeds = (int(match[2] or 0), get_args(Purpose).index(purpose))

    def __getitem__(self, index: int) -> Scene:
        return Scene(np.random.RandomState([*self._seeds, index]), *self._size)


def is_synthetic(path: Path) -> bool:
    """Whether `path` asks for generated scenes. An existing file of that name comes first."""
    return str(path).partition(":")[0] == "synthetic" and not path.exists()
