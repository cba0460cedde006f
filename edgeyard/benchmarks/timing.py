"""Timing bundles from frame in to answer out."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict

import numpy as np

from edgeyard.benchmarks.footprint import example_inputs, footprint
from edgeyard.benchmarks.machine import Watch, environment
from edgeyard.benchmarks.power.external import external_meter
from edgeyard.benchmarks.power.recording import require_readings
from edgeyard.benchmarks.results import STAGES, STATIC, Device, Latency, Mept, Report, Result
from edgeyard.benchmarks.sustained import Load
from edgeyard.bundle import GRAPH, Bundle
from edgeyard.errors import InputError, PrerequisiteError, VerificationError
from edgeyard.runtimes.backend import Settings, probe_problem
from edgeyard.runtimes.runner import Runner

log = logging.getLogger("edgeyard")
FEWEST_RUNS, MOST_RUNS = 20, 100_000
# Bundles take turns this long: short enough to share any drift, long enough to keep caches warm.
TURN_S = 0.25
WARM_UP_RUNS, STATIC_RUNS = 3, 20
LARGEST_FRAME_SIDE = 16384
# The eWaSR paper averages over this many of the camera's answers.
DEVICE_RUNS = 200


class Trial:
    """One bundle's samples."""

    def __init__(
        self, runner: Runner, frame_size: tuple[int, int] | None, clock: Callable[[], float]
    ) -> None:
        self.runner, self._clock = runner, clock
        self.samples: list[tuple[float, float, float]] = []
        self.spent = 0.0
        if problem := probe_problem(runner.backend, runner.bundle):
            raise VerificationError(
                f"{runner.bundle.path} is wrong on its probe here, so it was not timed: {problem}. "
                "Export it again on this machine to find the cause."
            )
        self._inputs = example_inputs(runner, frame_size)
        self.watch = Watch()
        self._frame_size = self._inputs["image"].shape[:2] if runner.manifest.task else None

    def run_once(self) -> tuple[float, float, float]:
        task, backend, clock = self.runner.task, self.runner.backend, self._clock
        start = clock()
        feeds = self.runner.prepare(self._inputs)
        prepared = clock()
        outputs = backend.infer(feeds)
        inferred = clock()
        task.finish(outputs, self._inputs)
        return prepared - start, inferred - prepared, clock() - inferred

    def time_static_stage(self) -> list[float]:
        """Milliseconds to take in a new prompt, or other new slow-changing inputs."""
        if (static := self.runner.static) is None:
            return []
        feeds, samples = self.runner.task.prepare(self._inputs), []
        for _ in range(STATIC_RUNS):
            static.forget()
            start = self._clock()
            static(feeds)
            samples.append(1000 * (self._clock() - start))
        return samples

    def is_done(self, seconds: float, runs: int | None) -> bool:
        count = len(self.samples)
        if runs is not None:
            return count >= runs
        return count >= MOST_RUNS or (self.spent >= seconds and count >= FEWEST_RUNS)

    def take_turn(self, seconds: float, runs: int | None) -> None:
        until = self.spent + TURN_S
        with self.watch:
            while self.spent < until and not self.is_done(seconds, runs):
                self.samples.append(self.run_once())
                self.spent += sum(self.samples[-1])

    def result(self) -> Result:
        manifest, backend = self.runner.manifest, self.runner.backend
        stages = dict(zip(STAGES, 1000 * np.array(self.samples).T, strict=True))
        total = np.sum(list(stages.values()), axis=0)
        if static := self.time_static_stage():
            stages[STATIC] = np.array(static)
        return Result(
            bundle=self.runner.bundle.path.resolve().name,
            model=manifest.model,
            graph_sha256=manifest.files[GRAPH],
            target=manifest.target,
            precision=manifest.precision,
            runtime=backend.description,
            threads=backend.threads,
            frame_size=self._frame_size,
            latency_ms={name: Latency.of(ms) for name, ms in (stages | {"total": total}).items()},
            fps=1000 / total.mean(),
            samples_ms={name: ms.round(6).tolist() for name, ms in stages.items()},
            thermal=self.watch.thermal,
        )

    def result_under(self, load: Load) -> Result:
        """With the figures that need the machine to themselves."""
        log.info("Running %s without a pause", self.runner.bundle.path)
        with self.watch:
            fields, no_power = load.measure(self.runner, self._inputs)
            missing = {"power": no_power} if no_power else {}
            fields["device"] = self._device(load.runs or DEVICE_RUNS, missing)
        return self.result().model_copy(update=fields | {"not_measured": missing})

    def _device(self, runs: int, missing: dict[str, str]) -> Device | None:
        backend, feeds = self.runner.backend, self.runner.prepare(self._inputs)
        if (facts := backend.device_facts()) is None:
            return None
        stages = backend.stage_times(feeds, runs)
        try:
            latency, fps = backend.time_from_camera(feeds, runs) or (None, None)
        except PrerequisiteError as reason:
            latency, fps, missing["camera_fps"] = None, None, str(reason)
        return Device(
            **asdict(facts),
            stages_ms={name: Latency.of(np.array(ms)) for name, ms in stages.items()},
            camera_latency_ms=latency,
            camera_fps=fps,
        )


def _take_turns(trials: Sequence[Trial], load: Load, latency_only: bool) -> list[Result]:
    log.info("Timing")
    while waiting := [trial for trial in trials if not trial.is_done(load.seconds, load.runs)]:
        for trial in waiting:
            trial.take_turn(load.seconds, load.runs)
    return [trial.result() if latency_only else trial.result_under(load) for trial in trials]


def _with_footprint(result: Result, bundle: Bundle, settings: Settings) -> Result:
    try:
        fields = footprint(bundle.path, settings, result.frame_size)
    except PrerequisiteError as reason:
        why = dict.fromkeys(("load_ms", "peak_memory_mb"), str(reason))
        fields = {"not_measured": result.not_measured | why}
    return result.model_copy(update=fields)


def _with_mept(result: Result, score: float) -> Result:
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
) -> Report:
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
    timed: dict[int, Result] = {}
    with ExitStack() as stack:
        sharing: dict[int, Trial] = {}
        for index, bundle in enumerate(opened):
            log.info("Loading %s", bundle.path)
            trial = Trial(stack.enter_context(Runner(bundle, settings)), frame_size, clock)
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
    return Report(environment=machine, results=tuple(results))
