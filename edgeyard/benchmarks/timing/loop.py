"""The timing loop that `bench`, `check` and export share.

Whatever is compared takes turns, so that a machine that heats up or gets busy slows all alike.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

# One frame's milliseconds, stage by stage.
FrameTimes = Sequence[float]
# Milliseconds, with a row for each frame and a column for each stage.
Frames = np.ndarray


class Timings:
    """The frames that have been timed so far."""

    def __init__(self) -> None:
        self.rows: list[FrameTimes] = []
        self.total_ms = 0.0

    def add(self, *rows: FrameTimes) -> None:
        """Record these frames."""
        self.rows += rows
        self.total_ms += sum(map(sum, rows))

    @property
    def frames(self) -> Frames:
        """All of them as an array."""
        return np.array(self.rows)


@dataclass(frozen=True)
class Duration:
    """How long to run: for `ms` and at least `fewest` frames, but never past `most` frames."""

    ms: float = 0
    fewest: int = 1
    most: float = math.inf

    def is_over(self, frames: int, ms: float) -> bool:
        """Whether a run of that many frames, which took `ms`, is long enough."""
        return frames >= self.most or (frames >= self.fewest and ms >= self.ms)

    def is_over_for(self, timings: Iterable[Timings]) -> bool:
        """Whether each of these runs is long enough."""
        return all(self.is_over(len(each.rows), each.total_ms) for each in timings)


_QUICK = Duration(700, fewest=7, most=200)


def time_stages(stages: Iterable[Callable[[Any], Any]], value: Any) -> FrameTimes:
    """Time each stage. The first is called with `value`, and each other with the last result."""
    moments = [perf_counter()]
    for stage in stages:
        value = stage(value)
        moments.append(perf_counter())
    return [1000 * (end - start) for start, end in pairwise(moments)]


def time_call(call: Callable[[], object]) -> FrameTimes:
    """Time a call as a frame of one stage."""
    return time_stages([lambda _: call()], None)


def repeat(
    time_frame: Callable[[], FrameTimes],
    duration: Duration,
    timings: Timings | None = None,
    turn_ms: float = math.inf,
) -> Timings:
    """Add frames to `timings` until they fill `duration`, or this call has added `turn_ms`."""
    timings = timings or Timings()
    until = timings.total_ms + turn_ms
    while timings.total_ms < until and not duration.is_over(len(timings.rows), timings.total_ms):
        timings.add(time_frame())
    return timings


def take_turns(
    turns: Sequence[Callable[[Timings], object]],
    is_done: Callable[[Sequence[Timings]], bool],
    order: random.Random | None = None,
) -> list[Timings]:
    """Let each turn add to its own timings, over and over, until `is_done`.

    With `order`, the turns are shuffled each time round.
    """
    timings = [Timings() for _ in turns]
    pairs = list(zip(turns, timings, strict=True))
    while not is_done(timings):
        for turn, own in order.sample(pairs, len(pairs)) if order else pairs:
            turn(own)
    return timings


def quick_latencies(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each call's milliseconds, from about a second and a half of turns for each.

    It is the lower quartile, since noise only ever adds time.
    """

    def turn(call: Callable[[], object], timings: Timings) -> None:
        call()  # refills the caches
        timings.add(time_call(call))

    def is_done(timings: Sequence[Timings]) -> bool:
        mean_ms = sum(each.total_ms for each in timings) / len(timings)
        return _QUICK.is_over(len(timings[0].rows), mean_ms)

    timings = take_turns([partial(turn, call) for call in calls], is_done)
    return [float(np.percentile(each.frames, 25)) for each in timings]
