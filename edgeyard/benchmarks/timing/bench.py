"""`edgeyard bench`: bundles take turns for latency, and then each has the machine to itself."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from edgeyard.benchmarks.machine import environment
from edgeyard.benchmarks.power.external import external_meter
from edgeyard.benchmarks.power.recording import require_readings
from edgeyard.benchmarks.results import BenchReport, BenchResult, Mept
from edgeyard.benchmarks.timing.bundle_timer import MOST_RUNS, BundleTimer
from edgeyard.benchmarks.timing.startup import measure_startup
from edgeyard.benchmarks.timing.sustained import Load
from edgeyard.bundle import Bundle
from edgeyard.errors import InputError, PrerequisiteError
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.runner import Runner

log = logging.getLogger("edgeyard")
WARM_UP_RUNS = 3
LARGEST_FRAME_SIDE = 16384


def _take_turns(trials: Sequence[BundleTimer], load: Load, latency_only: bool) -> list[BenchResult]:
    log.info("Timing")
    while waiting := [trial for trial in trials if not trial.is_done(load.seconds, load.runs)]:
        for trial in waiting:
            trial.take_turn(load.seconds, load.runs)
    return [trial.result() if latency_only else trial.result_under(load) for trial in trials]


def _with_footprint(result: BenchResult, bundle: Bundle, settings: Settings) -> BenchResult:
    try:
        fields = measure_startup(bundle.path, settings, result.frame_size)
    except PrerequisiteError as reason:
        why = dict.fromkeys(("load_ms", "peak_memory_mb"), str(reason))
        fields = {"not_measured": result.not_measured | why}
    return result.model_copy(update=fields)


def _with_mept(result: BenchResult, score: float) -> BenchResult:
    if result.power is None:
        why = {"mept": "it divides by the watts"}
        return result.model_copy(update={"not_measured": result.not_measured | why})
    watts = result.power.loaded_w
    return result.model_copy(update={"mept": Mept(score=score, watts=watts, value=score / watts)})


def bench(
    *bundles: str | os.PathLike[str],
    threads: int | None = None,
    seconds: float = 5.0,
    runs: int | None = None,
    frame_size: tuple[int, int] | None = None,
    fps: float | None = None,
    scores: Sequence[float] = (),
    meter_command: str | None = None,
    meter_port: str | None = None,
    dla: int | None = None,
    device: str | None = None,
    latency_only: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> BenchReport:
    """Time each bundle for `seconds`, or for `runs` frames, taking turns.

    Then, unless `latency_only`, run each alone for its throughput, power and memory.
    """
    if not bundles or (threads is not None and threads < 1):
        raise InputError("Give a bundle, and 1 or more threads.")
    if not 0 < seconds <= 3600 or not 0 < (1 if runs is None else runs) <= MOST_RUNS:
        raise InputError(
            f"Give --seconds up to 3600 and --runs up to {MOST_RUNS}, both above zero."
        )
    if frame_size and not 0 < min(frame_size) <= max(frame_size) <= LARGEST_FRAME_SIDE:
        raise InputError(f"Give --frame-size from 1 to {LARGEST_FRAME_SIDE} pixels a side.")
    if fps is not None and not 0.1 <= fps <= 1000:
        raise InputError("Give --fps from 0.1 to 1000.")
    if len(scores) not in (0, len(bundles)) or not all(0 <= x < math.inf for x in scores):
        raise InputError("Give --score once for each bundle, in their order, and not below zero.")
    load = Load(seconds, runs, fps, external_meter(meter_command, meter_port))
    if latency_only and (fps or scores or load.meter):
        raise InputError("--latency-only takes no --fps, --score or meter. Leave it out.")
    opened, machine = list(map(Bundle.open, bundles)), environment()
    settings = Settings(threads, dla=dla, device=device)
    if load.meter:
        require_readings(load.meter)
    timed: dict[int, BenchResult] = {}
    with ExitStack() as stack:
        sharing: dict[int, BundleTimer] = {}
        for index, bundle in enumerate(opened):
            log.info("Loading %s", bundle.path)
            trial = BundleTimer(stack.enter_context(Runner(bundle, settings)), frame_size, clock)
            for _ in range(WARM_UP_RUNS):
                trial.run_once()
            if trial.runner.backend.exclusive:  # the next bundle may need its device
                with trial.runner:
                    (timed[index],) = _take_turns([trial], load, latency_only)
            else:
                sharing[index] = trial
        if sharing:
            timed |= zip(sharing, _take_turns([*sharing.values()], load, latency_only), strict=True)
    results = [timed[index] for index in range(len(opened))]
    if not latency_only:
        results = [_with_footprint(*pair, settings) for pair in zip(results, opened, strict=True)]
    if scores:
        results = list(map(_with_mept, results, scores))
    return BenchReport(environment=machine, results=tuple(results))
