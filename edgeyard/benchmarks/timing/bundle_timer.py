"""One loaded bundle's timing, from frame in to answer out."""

import logging
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from edgeyard.benchmarks.machine import ThermalMonitor
from edgeyard.benchmarks.results import STAGES, STATIC, BenchResult, Device, Latency
from edgeyard.benchmarks.timing.startup import example_inputs
from edgeyard.benchmarks.timing.sustained import Load
from edgeyard.bundle import GRAPH
from edgeyard.errors import PrerequisiteError, VerificationError
from edgeyard.runtimes.probe import probe_problem
from edgeyard.runtimes.runner import Runner

log = logging.getLogger("edgeyard")
FEWEST_RUNS, MOST_RUNS = 20, 100_000
# Bundles take turns this long: short enough to share any drift, long enough to keep caches warm.
TURN_S = 0.25
STATIC_RUNS = 20
# The eWaSR paper averages over this many of the camera's answers.
DEVICE_RUNS = 200


class BundleTimer:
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
        self.watch = ThermalMonitor()
        self._frame_size = self._inputs["image"].shape[:2] if runner.manifest.task else None

    def run_once(self) -> tuple[float, float, float]:
        backend, clock = self.runner.backend, self._clock
        start = clock()
        feeds = self.runner.preprocess(self._inputs)
        prepared = clock()
        outputs = backend.infer(feeds)
        inferred = clock()
        self.runner.postprocess(outputs, self._inputs)
        return prepared - start, inferred - prepared, clock() - inferred

    def time_static_stage(self) -> list[float]:
        """Milliseconds to take in a new prompt, or other new slow-changing inputs."""
        if (static := self.runner.static) is None:
            return []
        feeds, samples = self.runner.task.preprocess(self._inputs), []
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

    def result(self) -> BenchResult:
        manifest, backend = self.runner.manifest, self.runner.backend
        stages = dict(zip(STAGES, 1000 * np.array(self.samples).T, strict=True))
        total = np.sum(list(stages.values()), axis=0)
        if static := self.time_static_stage():
            stages[STATIC] = np.array(static)
        return BenchResult(
            bundle=self.runner.bundle.name,
            bundle_id=manifest.id,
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

    def result_under(self, load: Load) -> BenchResult:
        """With the figures that need the machine to themselves."""
        log.info("Running %s without a pause", self.runner.bundle.path)
        with self.watch:
            fields, no_power = load.measure(self.runner, self._inputs)
            missing = {"power": no_power} if no_power else {}
            fields["device"] = self._device(min(load.runs or DEVICE_RUNS, DEVICE_RUNS), missing)
        return self.result().model_copy(update=fields | {"not_measured": missing})

    def _device(self, runs: int, missing: dict[str, str]) -> Device | None:
        backend, feeds = self.runner.backend, self.runner.preprocess(self._inputs)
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
