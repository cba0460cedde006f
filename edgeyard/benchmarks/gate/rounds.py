"""One round: each bundle in a fresh process, timed in turns whose order is random."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from edgeyard.benchmarks.gate.timing_process import TimingProcess
from edgeyard.benchmarks.timing.loop import Duration, Frames, Timings, take_turns

# How long each bundle runs in a round: if its times are steady, and if they are not.
SHORTEST, LONGEST = Duration(100, fewest=5), Duration(800, fewest=15)
# A device is slow to open and to reach its clock speed, so each visit takes the longest time.
_ON_DEVICE = Duration(LONGEST.ms, SHORTEST.fewest)
# Other work only ever adds time, so the fast frames are those that tell most about the bundle.
PERCENTILE = 10
# Times are steady once twice that share of the frames are within this factor of the fastest.
STEADY = 1.05
Start = Callable[[], TimingProcess]


def frame_ms(frames: Frames) -> float:
    """The time that stands for these frames: a low percentile of their totals."""
    return float(np.percentile(frames.sum(axis=1), PERCENTILE))


def play_round(starts: Sequence[Start], together: bool, order: random.Random) -> list[Frames]:
    """Each process's frames. Unless `together`, one process ends before the next starts."""
    sides = order.sample(range(len(starts)), len(starts))
    frames: dict[int, Frames] = {}
    is_done = partial(_is_done, SHORTEST if together else _ON_DEVICE)
    for group in [sides] if together else [[side] for side in sides]:
        with ExitStack() as stack:
            timers = [stack.enter_context(starts[side]()) for side in group]
            for timer in timers:  # in turn, since two may write one cache
                timer.load()
            timings = take_turns([timer.take_turn for timer in timers], is_done, order)
            frames |= zip(group, (each.frames for each in timings), strict=True)
    return [frames[side] for side in sorted(frames)]


def _is_done(shortest: Duration, timings: Sequence[Timings]) -> bool:
    """A noisy round goes on, to reach a quiet spell. The bundles are not compared here."""
    unfinished = (each for each in timings if not LONGEST.is_over_for([each]))
    totals = (each.frames.sum(axis=1) for each in unfinished)
    return shortest.is_over_for(timings) and all(
        np.percentile(ms, 2 * PERCENTILE) <= STEADY * ms.min() for ms in totals
    )
