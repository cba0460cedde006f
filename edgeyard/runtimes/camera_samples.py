"""A device's camera as the samples of `edgeyard run`."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Sample, Samples, auxiliary_readers, frame_name, require_taken
from edgeyard.errors import InputError
from edgeyard.tasks.base import Task


class CameraSamples(Samples):
    """Named as a video's frames are. Made first, so that bad extras cost no start of a device."""

    def __init__(self, task: Task, extras: DataOptions, count: int | None) -> None:
        require_taken(task, extras)
        if extras.bit_depth:
            raise InputError("The camera gives 8 bits. Leave out --bit-depth.")
        self.frames: Iterable[np.ndarray] = ()
        self.count, self.video_fps = count or 0, None
        # No folder lies beside a camera, so each further input must be given.
        self._auxiliary = auxiliary_readers(Path(os.devnull), task.input_names, extras)

    @property
    def place(self) -> Path:
        return Path("camera")

    def read(self, indices: Iterable[int] | None = None, truth: bool = False) -> Iterator[Sample]:
        for index, frame in enumerate(itertools.islice(self.frames, self.count or None)):
            name = frame_name(index)
            yield Sample(name, self._with_auxiliary(name, frame))
