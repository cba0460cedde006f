"""A meter's readings over time."""

import threading
import time

import numpy as np

from edgeyard.benchmarks.power.meter import Meter, MeterError
from edgeyard.benchmarks.results import Power

# A measurement lasts for at least this many readings, however slow the sensor is.
FEWEST_READINGS = 10
# The first readings after a change of load still reflect the earlier load.
SETTLING_READINGS = 2
LONGEST_SILENCE_S = 10.0
MOST_POINTS_KEPT = 1000


class Recording:
    """Reads on a thread of its own inside a `with` block. A meter that fails sets `problem`."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._stop, self._stopped = meter, threading.Event(), threading.Event()
        # No daemon, so that even an interrupted exit waits for it to stop the meter's command.
        self._thread = threading.Thread(target=self._record)
        self.series: list[tuple[float, float]] = []
        self.problem: str | None = None

    def __enter__(self) -> "Recording":
        self._began = time.perf_counter()
        try:
            self._thread.start()
        except BaseException:
            self._stop.set()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._stopped.wait()  # an interrupted join() would mark the thread as ended

    def _record(self) -> None:
        try:
            for watts in self._meter.readings(self._stop):
                self.series.append((time.perf_counter(), watts))
        except MeterError as error:
            self._fail(str(error))
        finally:
            self._stopped.set()

    def _fail(self, problem: str) -> None:
        said = f", after it printed '{self._meter.said}'" if self._meter.said else ""
        self.problem = self.problem or problem + said

    def needs_more(self, since: int, count: int | None = None) -> bool:
        """Whether too few readings have come since `series` had the length `since`."""
        latest = self.series[-1][0] if self.series else self._began
        if time.perf_counter() - latest > LONGEST_SILENCE_S:
            self._fail(f"{self._meter.description} gave no watts for {LONGEST_SILENCE_S:g} s")
        wanted = count or SETTLING_READINGS + FEWEST_READINGS
        return not self.problem and len(self.series) - since < wanted

    def rest(self, count: int | None = None) -> slice:
        """Wait for enough readings with no load. Returns their place in `series`."""
        since = len(self.series)
        while self.needs_more(since, count):
            time.sleep(0.02)
        return slice(since, len(self.series))

    def _mean_watts(self, span: slice) -> float:
        times, watts = np.array(self.series[span][SETTLING_READINGS - 1 :]).T
        return float(np.average(watts[1:], weights=np.diff(times)))

    def power(self, idle: slice, loaded: slice, load_began: float, fps: float) -> Power:
        """The result for these two ranges of `series`, with the load running at `fps`."""
        if self.problem:
            raise MeterError(self.problem)
        if (watts := self._mean_watts(loaded)) <= 0:
            raise MeterError(f"{self._meter.description} read no watts under load")
        points = np.array(self.series[idle] + self.series[loaded]) - (load_began, 0)
        groups = np.array_split(points, min(len(points), MOST_POINTS_KEPT))
        return Power(
            meter=self._meter.description,
            idle_w=self._mean_watts(idle),
            loaded_w=watts,
            joules_per_frame=watts / fps,
            frames_per_joule=fps / watts,
            series=tuple(tuple(group.mean(axis=0).round(3).tolist()) for group in groups),
        )


def require_readings(meter: Meter) -> None:
    """Raise `MeterError` for a meter that gives no readings, before any time is spent."""
    with Recording(meter) as recording:
        recording.rest(1)
    if not recording.series:
        raise MeterError(
            f"No power reading: {recording.problem}. It must keep printing lines such as '7.5' "
            "or '7.5 W'."
        )
