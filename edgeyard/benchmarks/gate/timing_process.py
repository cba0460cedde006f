"""A process that loads one bundle and times it on request, and the handle on it."""

import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from edgeyard.benchmarks.results import Device
from edgeyard.benchmarks.timing.bundle_timer import BundleTimer
from edgeyard.bundle import Bundle
from edgeyard.errors import EdgeyardError, PrerequisiteError
from edgeyard.runtimes.backend import DeviceFacts, Settings
from edgeyard.runtimes.runner import Runner

# Ctrl-C is for the caller, which then ends it. With the caller's import path, no file in the
# working folder can shadow a module.
_PROGRAM = f"""
import sys
sys.path[:] = sys.argv[2:]
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
from {__name__} import serve
serve(int(sys.argv[1]))
"""
# NumPy's threads would otherwise spin on the cores for a tenth of a second after the probe's check.
_ENVIRONMENT = {"OPENBLAS_THREAD_TIMEOUT": "4"}
_CLOSING_S, _STDERR = 30, 2

Size = tuple[int, int]


@dataclass(frozen=True)
class RunSettings:
    runtime: str
    threads: int | None
    frame_size: Size | None
    device: str | None


def device_name(device: Device | DeviceFacts | None) -> str | None:
    if device is None:
        return None
    dla = None if device.dla_core is None else "DLA"
    return ", ".join(filter(None, (device.name, dla, device.link_speed)))


class TimingProcess:
    """Starts at once. Leaving the `with` block ends it."""

    loaded: RunSettings

    def __init__(self, bundle: Bundle, settings: Settings, frame_size: Size | None) -> None:
        self._bundle, self._job = bundle.path, (bundle, settings, frame_size)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # vendors' libraries print, and stdout is for results
                pass_fds=[theirs.fileno()],
            )

    def load(self) -> None:
        level = logging.getLogger("edgeyard").getEffectiveLevel()
        self.loaded = self._ask((level, *self._job))

    def take_turn(self, ms: float) -> np.ndarray:
        return 1000 * np.array(self._ask(ms / 1000))

    def _ask(self, request: object) -> Any:
        try:
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise PrerequisiteError(
                f"The process that ran {self._bundle} ended with status {self._process.wait()}. "
                f"Check the free memory, and see what `edgeyard bench {self._bundle}` says."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __enter__(self) -> "TimingProcess":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._connection.close()
        try:
            if failure is None:  # let it release its device
                with suppress(subprocess.TimeoutExpired):
                    self._process.communicate(timeout=_CLOSING_S)
        finally:
            self._process.kill()
            self._process.wait()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            _answer(connection, *connection.recv())
        except (EdgeyardError, OSError) as error:
            connection.send(error)
    os._exit(0)  # unloading the libraries takes as long as a round's timing


def _answer(
    connection: Connection, level: int, bundle: Bundle, settings: Settings, size: Size | None
) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edgeyard").setLevel(level)
    with Runner(bundle, settings) as runner:
        trial = BundleTimer(runner, size, time.perf_counter)
        trial.run_once()
        backend, task = runner.backend, bundle.manifest.task
        size = (size or task.frame.size) if task else None
        device = device_name(backend.device_facts())
        connection.send(RunSettings(backend.description, backend.threads, size, device))
        while True:
            until, frames = connection.recv() + time.perf_counter(), [trial.run_once()]
            while time.perf_counter() < until:
                frames.append(trial.run_once())
            connection.send(frames)
