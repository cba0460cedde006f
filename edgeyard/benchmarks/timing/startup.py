"""A bundle's load time and peak memory, in a process that holds nothing else."""

import json
import re
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from edgeyard.bundle import Bundle
from edgeyard.errors import PrerequisiteError, first_line
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.runner import Runner
from edgeyard.tasks.base import FrameTask, Inputs

FRAMES, TIMEOUT_S = 3, 300
# With the caller's import path, so that no file in the working folder shadows a module.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.measure(sys.argv[1])"


def example_inputs(runner: Runner, frame_size: tuple[int, int] | None) -> Inputs:
    if isinstance(runner.task, FrameTask):
        return runner.task.example(frame_size)
    return runner.bundle.probe(whole_model=True)[0]


def measure_startup(bundle: Path, settings: Settings, frame_size: tuple[int, int] | None) -> dict:
    """The fields of a `BenchResult`."""
    job = json.dumps([str(bundle), asdict(replace(settings, build=False)), frame_size])
    command = [sys.executable, "-c", _PROGRAM, job, *sys.path]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise PrerequisiteError(f"a fresh process took over {TIMEOUT_S} s") from None
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise PrerequisiteError(f"a fresh process failed ({first_line(said)})")
    return json.loads(re.findall(r'{"load_ms".*?}', done.stdout)[-1])  # vendors print there too


def measure(job: str) -> None:
    bundle, settings, frame_size = json.loads(job)
    start = time.perf_counter()
    with Runner(Bundle.open(bundle), Settings(**settings)) as runner:
        load_ms = 1000 * (time.perf_counter() - start)
        inputs = example_inputs(runner, frame_size and tuple(frame_size))
        for _ in range(FRAMES):
            runner(**inputs)
    # getrusage would count the parent's memory at the fork.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"load_ms": load_ms, "peak_memory_mb": int(peak_kib) * 1024 / 1e6}))
