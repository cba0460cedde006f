"""What a target implements in order to run a bundle."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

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
