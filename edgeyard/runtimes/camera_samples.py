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
    """A camera's frames, numbered like a video's. It checks the options before a device starts."""

    def __init__(self, task: Task, options: DataOptions, count: int | None) -> None:
        require_taken(task, options)
        if options.bit_depth:
            raise InputError("The camera gives 8 bits. Leave out --bit-depth.")
        self.frames: Iterable[np.ndarray] = ()
        self.count, self.video_fps = count or 0, None
        # No folder lies beside a camera, so each auxiliary input needs its option.
        self._auxiliary = auxiliary_readers(Path(os.devnull), task.auxiliary, options)

    @property
    def place(self) -> Path:
        return Path("camera")

    def read(self, indices: Iterable[int] | None = None, truth: bool = False) -> Iterator[Sample]:
        for index, frame in enumerate(itertools.islice(self.frames, self.count or None)):
            name = frame_name(index)
            yield Sample(name, self._with_auxiliary(name, frame))
