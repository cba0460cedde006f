"""Parting a user's samples into those to calibrate on and those to test on."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edgeyard.tasks.base import Sample, Task
from edgeyard.tasks.samples import Extras, Samples, spread
from edgeyard.tasks.synthetic import is_synthetic

MOST_SURVEYED, MOST_HELD_OUT = 2000, 256
_SKETCH = 256
# A sequence is cut into this many stretches, which the two parts take in turn.
_STRETCHES, _SHORTEST_STRETCH = 4, 10


@dataclass(frozen=True)
class Part:
    samples: Samples
    indices: Sequence[int]

    def read(self, most: int | None = None, truth: bool = False) -> Iterator[Sample]:
        return self.samples.read(self.indices[:most], truth)


def split(
    data: Path, eval_data: Path | None, task: Task, extras: Extras, hold_out: bool
) -> tuple[Part, Part | None]:
    """Each part is ordered by its samples' contents, so their names and order change nothing."""
    samples, tested = Samples(data, task, extras, "calibrate"), None
    if apart := eval_data or (data if hold_out and is_synthetic(data) else None):
        others = Samples(apart, task, extras, "hold out")
        tested = Part(others, spread(range(others.count), MOST_SURVEYED))
    if is_synthetic(data):
        return Part(samples, range(samples.count)), tested
    indices = spread(range(samples.count), MOST_SURVEYED)
    keys, sketches = zip(*map(_fingerprint, samples.read(indices)), strict=True)
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    if tested or not hold_out or len(keys) == 1:
        return Part(samples, [indices[n] for n in order]), tested
    if samples.video_fps or _is_sequence(np.array(sketches)):
        stretches = _STRETCHES if len(keys) >= _STRETCHES * _SHORTEST_STRETCH else 2
        held = order * stretches // len(keys) % 2 == 1
    else:
        held = np.arange(len(keys)) >= len(keys) // 2
    seen = {keys[n][0] for n in order[~held]}
    unseen = [indices[n] for n in order[held] if keys[n][0] not in seen][:MOST_HELD_OUT]
    calibration = Part(samples, [indices[n] for n in order[~held]])
    return calibration, Part(samples, unseen) if unseen else None


def _fingerprint(sample: Sample) -> tuple[tuple[bytes, ...], np.ndarray]:
    """Hashes of the inputs, the largest first, and a coarse picture of that one."""
    arrays = sorted(map(np.asarray, sample.inputs.values()), key=lambda array: -array.size)
    main = arrays[0]
    if main.dtype == np.uint8 and main.ndim == 3 and main.shape[2] == 3:
        main = cv2.resize(main, (8, 8), interpolation=cv2.INTER_AREA)
    sketch = main.ravel()[np.arange(_SKETCH) * main.size // _SKETCH].astype(np.float64)
    return tuple(hashlib.sha256(array.tobytes()).digest() for array in arrays), sketch


def _is_sequence(sketches: np.ndarray) -> bool:
    """Whether each sample looks far more like the next than like a distant one."""

    def distance(step: int) -> float:
        return float(np.median(np.abs(sketches[step:] - sketches[:-step]).mean(1)))

    return distance(1) < 0.7 * distance(len(sketches) // 2)
