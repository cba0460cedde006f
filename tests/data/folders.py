"""Tasks and small data sets for the tests of the readers."""

from pathlib import Path

import numpy as np
from PIL import Image

from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Samples
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task

FRAME = FrameSpec(size=(96, 128))


SEGMENTING = frame_task(
    TaskSpec(kind="segmentation", frame=FRAME, classes=("obstacle", "water", "sky")), Path
)


CLASSIFYING = frame_task(TaskSpec(kind="classification", frame=FRAME, classes=("a", "b")), Path)


DETECTING = frame_task(TaskSpec(kind="detection", frame=FRAME, classes=("boat", "buoy")), Path)


IDS = np.uint8([[0, 1, 2, 2]] * 3)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)


def frames(folder, *names):
    for name in names:
        save(folder / name, np.zeros((3, 4, 3), np.uint8))


def truths(path, task, **options):
    return [sample.truth for sample in Samples(path, task, DataOptions(**options)).read(truth=True)]


def named(kind, *classes):
    return frame_task(TaskSpec(kind=kind, frame=FRAME, classes=classes), Path)
