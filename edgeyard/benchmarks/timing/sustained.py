"""Running without a pause, or at a camera's rate, and the power that this draws."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeyard.benchmarks.power.meter import Meter, MeterError
from edgeyard.benchmarks.power.recording import Recording
from edgeyard.benchmarks.power.sensors import sensor_for
from edgeyard.benchmarks.results import FixedRate, Latency, Power
from edgeyard.runtimes.runner import Runner
from edgeyard.tasks.base import Inputs

# Whether to go on, given the frames and the seconds so far.
GoOn = Callable[[int, float], bool]


def flat_out(runner: Runner, inputs: Inputs, go_on: GoOn) -> float:
    """Frames a second, overlapping as many as the device can."""
    start = time.perf_counter()

    def samples() -> Iterator[Inputs]:
        count = 0
        while go_on(count, time.perf_counter() - start):
            count += 1
            yield inputs

    return sum(1 for _ in runner.stream(samples())) / (time.perf_counter() - start)


def at_rate(
    work: Callable[[], object],
    fps: float,
    go_on: GoOn,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> tuple[FixedRate, float]:
    """As with a camera, a busy runner goes on to the newest frame. Also gives answers a second."""
    delays: list[float] = []
    start, frame = clock(), 0
    while not delays or go_on(frame, frame / fps):
        sleep(max(0, start + frame / fps - clock()))
        work()
        elapsed = clock() - start
        delays.append(elapsed - frame / fps)
        frame = max(frame + 1, math.floor(elapsed * fps))
    sleep(max(0, start + frame / fps - clock()))
    missed = frame - sum(delay <= 1 / fps for delay in delays)
    latency = Latency.of(1000 * np.array(delays))
    rate = FixedRate(fps=fps, frames=frame, missed=missed, latency_ms=latency)
    return rate, len(delays) / (clock() - start)


@dataclass(frozen=True)
class Load:
    """Each run lasts `seconds`, or else `runs` frames, and as much longer as its meter needs."""

    seconds: float
    runs: int | None = None
    fps: float | None = None
    # In place of the machine's own sensor.
    meter: Meter | None = None

    def measure(self, runner: Runner, inputs: Inputs) -> tuple[dict[str, Any], str | None]:
        """The fields of a `BenchResult`, and why there is no power among them."""
        with ExitStack() as stack:
            try:
                meter = self.meter or sensor_for(runner.backend.processor)
                metered = _Metered(self, stack.enter_context(Recording(meter)))
            except MeterError as reason:
                metered = _Metered(self, None, str(reason))
            throughput = flat_out(runner, inputs, metered.begin())
            fields: dict[str, Any] = {"throughput_fps": throughput}
            fields["power"] = metered.end(throughput)
            if self.fps:
                rate, answered = at_rate(lambda: runner(**inputs), self.fps, metered.begin())
                fields["fixed_rate"] = rate.model_copy(update={"power": metered.end(answered)})
        return fields, metered.problem


class _Metered:
    """Spans of load, each set against one span of rest."""

    def __init__(self, load: Load, recording: Recording | None, problem: str | None = None) -> None:
        self._load, self._recording, self.problem = load, recording, problem
        self._idle = recording.rest() if recording else slice(0)

    def begin(self) -> GoOn:
        load, recording = self._load, self._recording
        self._since, self._began = len(recording.series) if recording else 0, time.perf_counter()

        def go_on(frames: int, seconds: float) -> bool:
            short = frames < load.runs if load.runs else not frames or seconds < load.seconds
            return bool(recording and recording.needs_more(self._since)) or short

        return go_on

    def end(self, fps: float) -> Power | None:
        if self._recording is None:
            return None
        try:
            loaded = slice(self._since, len(self._recording.series))
            return self._recording.power(self._idle, loaded, self._began, fps)
        except MeterError as reason:
            self.problem = str(reason)
            return None
