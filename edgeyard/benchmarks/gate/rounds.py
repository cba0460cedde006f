"""One round: each bundle in a fresh process, timed in turns whose order is random."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

import numpy as np

TURN_MS = 10
# A side's time and frames: a round has at least the first of each, and ends by the second.
ROUND_MS, ROUND_FRAMES = (100, 800), (5, 15)
# Other work only ever adds time, so the fast frames are those that tell most about the bundle.
PERCENTILE = 10
# A round is settled once twice that share of its frames are this near to the fastest.
SETTLED = 1.05

# Milliseconds, with a row for each frame and a column for each stage.
Frames = np.ndarray


class Timer(Protocol):
    def load(self) -> None: ...

    def take_turn(self, ms: float) -> Frames:
        """At least one frame, and more until `ms` have passed."""


Start = Callable[[], AbstractContextManager[Timer]]


def frame_ms(frames: Frames) -> float:
    return float(np.percentile(frames.sum(axis=1), PERCENTILE))


def play_round(starts: Sequence[Start], together: bool, order: random.Random) -> list[Frames]:
    """Each side's frames. Unless `together`, one process ends before the next starts."""
    sides = order.sample(range(len(starts)), len(starts))
    frames: dict[int, Frames] = {}
    # A device is slow to open and to reach its clock speed, so each visit takes the longest time.
    least_ms = ROUND_MS[0] if together else ROUND_MS[1]
    for group in [sides] if together else [[side] for side in sides]:
        with ExitStack() as stack:
            timers = [stack.enter_context(starts[side]()) for side in group]
            for timer in timers:  # in turn, since two may write one cache
                timer.load()
            frames |= zip(group, _take_turns(timers, least_ms, order), strict=True)
    return [frames[side] for side in sorted(frames)]


def _take_turns(timers: Sequence[Timer], least_ms: float, order: random.Random) -> list[Frames]:
    turns: list[list[Frames]] = [[] for _ in timers]
    while True:
        for side in order.sample(range(len(timers)), len(timers)):
            turns[side].append(timers[side].take_turn(TURN_MS))
        frames = [np.concatenate(taken) for taken in turns]
        if all(_is_enough(side.sum(axis=1), least_ms) for side in frames):
            return frames


def _is_enough(ms: np.ndarray, least_ms: float) -> bool:
    """A disturbed round goes on, to reach a quiet spell. No side is compared with the other."""
    if ms.sum() < least_ms or len(ms) < ROUND_FRAMES[0]:
        return False
    settled = np.percentile(ms, 2 * PERCENTILE) <= SETTLED * ms.min()
    return bool(settled or (ms.sum() >= ROUND_MS[1] and len(ms) >= ROUND_FRAMES[1]))
