"""What a target implements in order to run a bundle."""

import os
import platform
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeyard.bundle import Tensors


@dataclass(frozen=True)
class Settings:
    # None leaves the choice to the runtime.
    threads: int | None = None
    # Whether to keep a compiled model for the next start.
    cache: bool = True
    # Whether a missing engine may be built, which takes minutes.
    build: bool = True


class Backend(ABC):
    """Built from a bundle and the settings. Inputs reach it checked, typed and contiguous."""

    # The runtime's name and version.
    description: str
    threads: int | None = None

    @abstractmethod
    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        """Safe on any thread. Returns arrays that no later call touches."""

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
