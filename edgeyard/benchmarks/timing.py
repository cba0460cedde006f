"""Timing bundles from frame in to answer out."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from edgeyard.benchmarks.machine import environment
from edgeyard.benchmarks.results import STAGES, STATIC, Latency, Report, Result
from edgeyard.bundle import GRAPH
from edgeyard.errors import InputError, VerificationError
from edgeyard.runtimes import agreement
from edgeyard.runtimes.runner import Runner, load
from edgeyard.tasks.base import FrameTask

log = logging.getLogger("edgeyard")
FEWEST_RUNS, MOST_RUNS = 20, 100_000
# Bundles take turns this long: short enough to share any drift, long enough to keep caches warm.
TURN_S = 0.25
WARM_UP_RUNS, STATIC_RUNS = 3, 20
LARGEST_FRAME_SIDE = 16384


class Trial:
    """One bundle's samples."""

    def __init__(
        self, runner: Runner, frame_size: tuple[int, int] | None, clock: Callable[[], float]
    ) -> None:
        self.runner, self._clock = runner, clock
        self.samples: list[tuple[float, float, float]] = []
        self.spent = 0.0
        feeds, expected = runner.bundle.probe()
        actual = runner.backend.infer(feeds)
        if problem := agreement.disagreement(actual, expected, runner.manifest.tolerance):
            raise VerificationError(
                f"{runner.bundle.path} is wrong on its probe here, so it was not timed: {problem}. "
                "Export it again on this machine to find the cause."
            )
        task = runner.task
        self._inputs = (
            task.example(frame_size)
            if isinstance(task, FrameTask)
            else runner.bundle.probe(whole_model=True)[0]
        )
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
        )


def bench(
    *bundles: str | os.PathLike[str],
    threads: int | None = None,
    seconds: float = 5.0,
    runs: int | None = None,
    frame_size: tuple[int, int] | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Report:
    """Time each bundle for `seconds`, or for `runs` frames, taking turns."""
    if not 0 < seconds <= 3600 or not 0 < (1 if runs is None else runs) <= MOST_RUNS:
        raise InputError(
            f"Give --seconds up to 3600 and --runs up to {MOST_RUNS}, both above zero."
        )
    if frame_size and not 0 < min(frame_size) <= max(frame_size) <= LARGEST_FRAME_SIDE:
        raise InputError(f"Give --frame-size from 1 to {LARGEST_FRAME_SIDE} pixels a side.")
    machine = environment()
    with ExitStack() as stack:
        trials = []
        for bundle in bundles:
            log.info("Loading %s", bundle)
            trials.append(Trial(stack.enter_context(load(bundle, threads)), frame_size, clock))
            for _ in range(WARM_UP_RUNS):
                trials[-1].run_once()
        log.info("Timing")
        while waiting := [trial for trial in trials if not trial.is_done(seconds, runs)]:
            for trial in waiting:
                trial.take_turn(seconds, runs)
        return Report(environment=machine, results=tuple(trial.result() for trial in trials))
