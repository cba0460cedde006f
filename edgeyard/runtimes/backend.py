"""What a target implements in order to run a bundle."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError

Processor = Literal["cpu", "gpu", "camera"]


@dataclass(frozen=True)
class Settings:
    # None leaves the choice to the runtime.
    threads: int | None = None
    # Whether to keep a compiled model for the next start.
    cache: bool = True
    # Whether a missing engine may be built, which takes minutes.
    build: bool = True
    # A Jetson's DLA core, in place of its GPU.
    dla: int | None = None
    # An OAK's id, USB port or IP address. None takes the first that is free.
    device: str | None = None
    # Whether to start the device's camera, for `frames`.
    camera: bool = False


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    memory_mb: float | None = None
    link_speed: str | None = None
    temperature_c: float | None = None
    dla_core: int | None = None
    fell_back: tuple[str, ...] = ()


class Backend(ABC):
    """Built from a bundle and the settings. Inputs reach it checked, typed and contiguous."""

    # The runtime's name and version.
    description: str
    threads: int | None = None
    # What does the work, and so which power meters see it.
    processor: Processor = "cpu"
    # How many calls it overlaps.
    contexts: int = 1
    # Whether its device holds only one bundle at a time.
    exclusive: bool = False

    @abstractmethod
    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        """Safe on any thread. Returns arrays that no later call touches."""

    def frames(self) -> Iterator[np.ndarray]:
        """The device's newest camera frame, as uint8 RGB, each time that one is asked for."""
        raise InputError("This runner has no camera. Load an oak bundle with camera=True.")

    def device_facts(self) -> DeviceFacts | None:
        return None

    def stage_times(self, feeds: Tensors, runs: int) -> dict[str, list[float]]:
        """Milliseconds for each step of `infer` that the device's own clock can time."""
        return {}

    def time_from_camera(self, feeds: Tensors, answers: int) -> tuple[float, float] | None:
        """Latency in milliseconds and FPS, where the device can feed itself."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector cannot."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_info(*fields: str) -> str:
    """The first of these that Linux lists for the processor, or else its architecture."""
    listing = Path("/proc/cpuinfo")
    pairs = (
        (line.partition(":") for line in listing.read_text().splitlines())
        if listing.exists()
        else ()
    )
    return next(
        (text.strip() for name, _, text in pairs if name.strip() in fields), platform.machine()
    )
