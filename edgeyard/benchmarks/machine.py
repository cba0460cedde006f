"""This machine's state: what it is, how it is set, and whether it throttled."""

import os
import platform
import re
import shutil
import subprocess
import threading
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np

import edgeyard
from edgeyard.benchmarks import sysfs
from edgeyard.benchmarks.results import Environment, Thermal
from edgeyard.runtimes.backend import cpu_info, usable_cores
from edgeyard.runtimes.registry import ask_each

# Set for a job on a board, which has no copy of the host's repository.
COMMIT_VARIABLE = "EDGEYARD_GIT_COMMIT"
WATCH_INTERVAL_S = 1.0
# Fans and alerts are cooling devices too, but slow nothing down.
_CLOCK_CAPS = re.compile("cpufreq|devfreq|processor|powerclamp", re.IGNORECASE)


def environment() -> Environment:
    """This machine, as a result records it."""
    processor = cpu_info("model name")
    board: dict[str, Any] = {"clocks_pinned": clocks_pinned()}
    for facts in ask_each(lambda target: target.board_facts()):
        board |= facts
    return Environment(
        time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        edgeyard=edgeyard.__version__,
        python=platform.python_version(),
        numpy=np.__version__,
        system=platform.platform(),
        processor=processor,
        cores=usable_cores(),
        load_average=os.getloadavg()[0],
        hardware=sysfs.text("proc/device-tree/model") or processor,
        git_commit=git_commit(),
        **board,
    )


def git_commit() -> str | None:
    """The working folder's commit, with "-dirty" if it has changes."""
    if COMMIT_VARIABLE in os.environ or not shutil.which("git"):
        return os.environ.get(COMMIT_VARIABLE) or None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def clocks_pinned(*gpu_names: str) -> bool | None:
    """Whether each CPU and GPU clock has its minimum at its maximum. None if none is listed."""
    lowest = sysfs.find("sys/devices/system/cpu/cpufreq/policy*/scaling_min_freq") + [
        path
        for path in sysfs.find("sys/class/devfreq/*/min_freq")
        if any(word in path.parent.name for word in ("gpu", *gpu_names))
    ]
    ranges = [
        (low, sysfs.number(path.with_name(path.name.replace("min", "max"))))
        for path in lowest
        if (low := sysfs.number(path)) is not None  # a power mode switches cores off
    ]
    return all(low == high for low, high in ranges) if ranges else None


def _by_type(pattern: str) -> list[tuple[str, Path]]:
    paths = sysfs.find(f"sys/class/thermal/{pattern}")
    return [(sysfs.text(path.with_name("type")) or path.parent.name, path) for path in paths]


class ThermalMonitor:
    """Follows temperatures and throttling inside `with` blocks, adding them up in `thermal`."""

    def __init__(self) -> None:
        self._zones = _by_type("thermal_zone*/temp")
        self._caps = [x for x in _by_type("cooling_device*/cur_state") if _CLOCK_CAPS.search(x[0])]
        self._counters = [
            (f"over-current ({path.name[:3]})", path)
            for path in sysfs.find("sys/class/hwmon/hwmon*/oc?_event_cnt")
        ] + [
            ("the processor's thermal limit", path)
            for path in sysfs.find("sys/devices/system/cpu/cpu0/thermal_throttle/*_throttle_count")
        ]
        self._start: dict[str, float] = {}
        self._peak: dict[str, float] = {}
        self._causes: set[str] = set()
        self._stop = threading.Event()

    def __enter__(self) -> "ThermalMonitor":
        self._counts = [sysfs.number(path) or 0 for _, path in self._counters]
        self._look()
        self._stop.clear()
        self._thread = threading.Thread(target=self._keep_looking, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        self._look()
        for (cause, path), before in zip(self._counters, self._counts, strict=True):
            if (sysfs.number(path) or 0) > before:
                self._causes.add(cause)

    def _keep_looking(self) -> None:
        while not self._stop.wait(WATCH_INTERVAL_S):
            self._look()

    def _look(self) -> None:
        for name, path in self._zones:
            if (millidegrees := sysfs.number(path)) is not None:
                first = self._start.setdefault(name, millidegrees / 1000)
                self._peak[name] = max(self._peak.get(name, first), millidegrees / 1000)
        self._causes.update(name for name, path in self._caps if (sysfs.number(path) or 0) > 0)

    @property
    def thermal(self) -> Thermal:
        """What it has seen so far."""
        return Thermal(
            start_c=self._start,
            peak_c=self._peak,
            throttled=bool(self._causes) if self._caps or self._counters else None,
            throttled_by=tuple(sorted(self._causes)),
        )
