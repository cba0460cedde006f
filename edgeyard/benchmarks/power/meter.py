"""What a power meter implements."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from time import perf_counter

from edgeyard.errors import PrerequisiteError
from edgeyard.runtimes.backend import Processor

# A sensor is read no more often than this, so that reading it is no load of its own.
SHORTEST_INTERVAL_S = 0.1


class MeterError(PrerequisiteError):
    """Power cannot be measured, and why."""


class Meter(ABC):
    """A source of power readings. Its constructor raises `MeterError` where it is absent."""

    # For a built-in sensor: its row in `edgeyard doctor`, and the processors that it covers.
    name: str
    sees: tuple[Processor, ...] = ()
    # The sensor, and what it covers.
    description: str
    # Its last line that was not a reading, which often says what is wrong.
    said = ""

    @abstractmethod
    def readings(self, stop: threading.Event) -> Iterator[float]:
        """Yield the mean watts since the previous reading, until `stop` is set."""


class EnergyCounter(Meter):
    """A meter that counts energy, and so misses nothing between two readings."""

    @abstractmethod
    def joules(self) -> float:
        """The energy used since any fixed moment."""

    def readings(self, stop: threading.Event) -> Iterator[float]:
        # Counters advance in steps of up to 100 ms, so each reading spans a few.
        used, then = self.joules(), perf_counter()
        while not stop.wait(2 * SHORTEST_INTERVAL_S):
            before, used, now = used, self.joules(), perf_counter()
            yield (used - before) / (now - then)
            then = now
