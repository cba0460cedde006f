"""A process that loads one bundle for one round, and times it on request."""

from dataclasses import dataclass
from multiprocessing.connection import Connection

from edgeyard.benchmarks.results import Device
from edgeyard.benchmarks.timing.bundle_timer import BundleTimer
from edgeyard.benchmarks.timing.loop import Duration, Timings, repeat
from edgeyard.benchmarks.timing.process import FreshProcess
from edgeyard.bundle import Bundle
from edgeyard.options import Size
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.runner import Runner

TURN_MS = 10


@dataclass(frozen=True)
class RunSettings:
    """How a bundle ran, as its runtime reported it."""

    runtime: str
    threads: int | None
    frame_size: Size | None
    device: Device | None


class TimingProcess(FreshProcess):
    """One bundle's process. `load` must come before the first turn."""

    loaded: RunSettings

    def __init__(self, bundle: Bundle, settings: Settings, frame_size: Size | None) -> None:
        super().__init__(bundle.path)
        self._arguments = bundle, settings, frame_size

    def load(self) -> None:
        """Load the bundle, check it on its probe and warm it up."""
        self.loaded = self.ask(_time_turns, *self._arguments)

    def take_turn(self, timings: Timings) -> None:
        """Add at least one frame, and more until `TURN_MS` have passed."""
        timings.add(*self.ask())


def _time_turns(caller: Connection, bundle: Bundle, settings: Settings, size: Size | None) -> None:
    with Runner(bundle, settings) as runner:
        timer, backend = BundleTimer(runner, size), runner.backend
        timer.time_frame()
        caller.send(RunSettings(backend.description, backend.threads, timer.size, timer.device()))
        while True:
            caller.recv()
            caller.send(repeat(timer.time_frame, Duration(TURN_MS)).rows)
