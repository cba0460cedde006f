"""Synthetic scenes and their labels."""

from pathlib import Path

import numpy as np
import pytest

from edgeyard import InputError
from edgeyard.data.samples import Samples
from edgeyard.data.scenes import COLOURS, OBSTACLE, Scene
from edgeyard.manifest import TaskSpec
from edgeyard.tasks import frame_task
from tests.data.folders import CLASSIFYING, FRAME, SEGMENTING
from tests.tasks.test_grounding import tokenizer  # noqa: F401


@pytest.fixture
def grounding(tokenizer):  # noqa: F811
    return frame_task(TaskSpec(kind="grounding", frame=FRAME, tokens=50), lambda _: tokenizer)


@pytest.mark.parametrize("seed", range(20))
def test_a_scenes_labels_are_exact(seed):
    height, width = np.random.RandomState(seed).randint(32, 200, 2)
    scene = Scene(np.random.RandomState(seed), height, width)
    assert scene.things and scene.image.shape == (height, width, 3)
    for thing in scene.things:
        assert (scene.mask[thing.window][thing.covered] == OBSTACLE).all()
        assert thing.covered.any(0).all() and thing.covered.any(1).all()  # the box is tight
        u, v, metres = scene.radar[scene.radar[:, 4] > 10, :3].T
        left, top, right, bottom = thing.box
        inside = (u > left) & (u < right) & (v > top) & (v < bottom)
        assert np.median(metres[inside]) == pytest.approx(thing.metres, abs=1)


def test_a_prompt_means_exactly_what_it_says(grounding):
    samples = Samples(Path("synthetic:60:3"), grounding, purpose="train")
    for index, sample in enumerate(samples.read()):
        words = sample.inputs["prompt"].split()
        meant = [
            list(thing.box)
            for thing in Scene(np.random.RandomState([3, 0, index]), *FRAME.size).things
            if {thing.kind, f"{thing.kind}s"} & set(words)
            and not (COLOURS.keys() - {thing.colour}) & set(words)
            and ("than" not in words or (thing.metres < int(words[3])) == ("closer" in words))
        ]
        assert meant and sample.truth["boxes"].tolist() == meant


def test_scenes_repeat_for_a_seed_and_differ_by_purpose():
    def first(name, purpose):
        return next(Samples(Path(name), SEGMENTING, purpose=purpose).read()).inputs["image"]

    assert np.array_equal(first("synthetic", "train"), first("synthetic:5", "train"))
    assert not np.array_equal(first("synthetic", "train"), first("synthetic", "evaluate"))
    assert not np.array_equal(first("synthetic", "train"), first("synthetic:5:1", "train"))
    with pytest.raises(InputError, match="your own --data"):
        Samples(Path("synthetic"), CLASSIFYING)
