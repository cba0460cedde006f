"""What a power meter implements."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from time import perf_counter

from edgeyard.errors import PrerequisiteError

# A sensor is read no more often than this, so that reading it is no load of its own.
SHORTEST_INTERVAL_S = 0.1


class MeterError(PrerequisiteError):
    """Why there are no watts."""


class Meter(ABC):
    """Making one raises MeterError where it is absent."""

    # The sensor, and what it covers.
    description: str
    # Its latest words that were no reading, which often tell what is wrong.
    said = ""

    @abstractmethod
    def readings(self, stop: threading.Event) -> Iterator[float]:
        """Watts, each as it arrives and for the time since the one before, until `stop` is set."""


class Counter(Meter):
    """A meter that counts energy, and so misses nothing between two readings."""

    @abstractmethod
    def joules(self) -> float:
        """Since any fixed moment."""

    def readings(self, stop: threading.Event) -> Iterator[float]:
        # Counters advance in steps of up to 100 ms, so each reading spans a few.
        used, then = self.joules(), perf_counter()
        while not stop.wait(2 * SHORTEST_INTERVAL_S):
            before, used, now = used, self.joules(), perf_counter()
            yield (used - before) / (now - then)
            then = now
