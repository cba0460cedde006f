"""`--data synthetic[:COUNT[:SEED]]`: generated scenes as labelled samples."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from edgeyard.data.scenes import KINDS, Scene, Thing
from edgeyard.errors import InputError
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import FrameTask, Task

Purpose = Literal["train", "validate", "calibrate", "hold out", "evaluate"]
MOST_SCENES = 1_000_000
_COUNTS = {"train": 4000, "validate": 64, "calibrate": 64, "hold out": 100, "evaluate": 200}
_DISTANCES_M = (20, 30, 50)
_SMALLEST_SIDE = 32


@dataclass(frozen=True)
class SyntheticSamples:
    """Scenes at the model's own size. Each purpose has scenes that no other sees."""

    spec: TaskSpec
    input_names: tuple[str, ...]
    count: int
    seeds: tuple[int, int]

    @classmethod
    def named(cls, path: Path, task: Task, purpose: Purpose) -> "SyntheticSamples | None":
        if not is_synthetic(path):
            return None
        match = re.fullmatch(r"synthetic(?::(\d{1,9})(?::(\d{1,9}))?)?", str(path))
        count = int(match[1] or _COUNTS[purpose]) if match else 0
        if not match or not 0 < count <= MOST_SCENES:
            raise InputError(f"Write synthetic:COUNT:SEED, with up to {MOST_SCENES:,} scenes.")
        classes = {"segmentation": 3, "detection": len(KINDS), "grounding": 0}
        if not isinstance(task, FrameTask) or classes.get(task.spec.kind) != len(task.spec.classes):
            raise InputError(
                "Synthetic scenes serve grounding, segmentation into obstacle, water and sky, and "
                "detection of boat and buoy. Give this model your own --data."
            )
        if min(task.spec.frame.size) < _SMALLEST_SIDE:
            raise InputError(f"Synthetic scenes need a --size of {_SMALLEST_SIDE} or more.")
        if purpose in ("validate", "hold out"):  # COUNT is for the scenes that these check
            count = min(count, _COUNTS[purpose]) if purpose == "validate" else _COUNTS[purpose]
        seeds = (int(match[2] or 0), get_args(Purpose).index(purpose))
        return cls(task.spec, task.input_names, count, seeds)

    def __getitem__(self, index: int) -> tuple[dict[str, Any], dict[str, Any]]:
        random = np.random.RandomState([*self.seeds, index])
        scene = Scene(random, *self.spec.frame.size)
        inputs: dict[str, Any] = {"image": scene.image, "imu": scene.horizon, "radar": scene.radar}
        truth, things = {"mask": scene.mask}, scene.things
        if self.spec.kind == "grounding":
            inputs["prompt"], things = _prompt(random, things)
            truth["mask"] = np.zeros_like(scene.mask)
            for thing in things:
                truth["mask"][thing.window] |= thing.covered
        if self.spec.kind != "segmentation":
            detecting = self.spec.kind == "detection"
            truth["boxes"] = np.array([thing.box for thing in things], np.float32)
            truth["classes"] = np.array([KINDS.index(thing.kind) * detecting for thing in things])
        return {n: inputs[n] for n in self.input_names}, truth


def is_synthetic(path: Path) -> bool:
    return str(path).partition(":")[0] == "synthetic" and not path.exists()


def _prompt(random: np.random.RandomState, things: list[Thing]) -> tuple[str, list[Thing]]:
    """A sentence that fits at least one thing, and all that it fits."""
    chosen, form = things[random.randint(len(things))], random.uniform()
    alike = [thing for thing in things if thing.kind == chosen.kind]
    if form < 0.1:
        return f"all {chosen.kind}s", alike
    if form < 0.6:
        meant = [thing for thing in alike if thing.colour == chosen.colour]
        return f"the {chosen.colour} {chosen.kind}{'s' * (len(meant) > 1)}", meant
    limit = _DISTANCES_M[random.randint(len(_DISTANCES_M))]
    near = chosen.metres < limit
    meant = [thing for thing in alike if (thing.metres < limit) == near]
    return f"{chosen.kind}s {'closer' if near else 'farther'} than {limit} m", meant
