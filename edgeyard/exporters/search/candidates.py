"""One graph at one precision, as a scratch bundle that can be run, timed and then adopted."""

import logging
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from edgeyard.bundle import GRAPH, Bundle, Tensors, seal
from edgeyard.calibration.converters import PrecisionConverter
from edgeyard.calibration.weight_pairs import saturation_facts
from edgeyard.errors import PrerequisiteError, VerificationError
from edgeyard.exporters.writing import save_graph, with_stored_probe
from edgeyard.manifest import Check
from edgeyard.passes.core import cost
from edgeyard.runtimes import emulator
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.runner import open_backend
from edgeyard.tasks.metrics.agreement import LIMITS
from edgeyard.verification.compare import Case, Mismatch, compare
from edgeyard.verification.tolerances import LEAST_TOLERANCE, against_emulator

log = logging.getLogger("edgeyard")
# What a MAC costs beside one in FP32, for a target that is not at hand.
_RELATIVE_COST = {"fp32": 1, "fp16": 0.5, "bf16": 0.5, "int8": 0.25}
# The MACs to spend on the runs that an INT8 probe is averaged over, and bounds on their number.
_DITHERING_EFFORT, _FEWEST_RUNS, _MOST_RUNS = 1e10, 3, 32
_TIMING_S, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.7, 7, 200


class Candidate:
    def __init__(
        self, base: Bundle, converter: PrecisionConverter, kept: Collection[str], scratch: Path
    ) -> None:
        self.converter, self.kept = converter, tuple(kept)
        self.reduced = reduced = converter.convert(kept)
        folder, manifest = Path(mkdtemp(dir=scratch)), base.manifest
        files = dict(manifest.files)
        if reduced.model is not converter.model or converter.precision == "int8":
            save_graph(reduced.model, folder / GRAPH, manifest.model.untrained)
            del files[GRAPH]
        for name in files:
            shutil.copyfile(base.path / name, folder / name)
        saturates = converter.target.int8.saturating_pairs
        changes = {
            "precision": converter.precision,
            "floats": converter.floats,
            "fp32_nodes": reduced.fp32_nodes,
            "approximations": converter.approximations,
            "kept_layers": self.kept,
            "layers": tuple(cost.layers(reduced.model.graph)),
            "files": files,
            "target_facts": saturation_facts(reduced.model.graph) if saturates else {},
        }
        self.bundle = seal(folder, manifest.model_copy(update=changes))
        self.milliseconds: float | None = None
        self._held: list[Case] | None = None

    @cached_property
    def backend(self) -> Backend:
        """The target itself on a CPU, and otherwise the emulator."""
        return open_backend(self.bundle, Settings(cache=False), not self.converter.target.on_host)

    def infer(self, feeds: Tensors) -> Tensors:
        return self.backend.infer(feeds)

    @property
    def estimated_cost(self) -> float:
        low, share = _RELATIVE_COST[self.converter.precision], self.reduced.share
        rest = self.converter.floats if self.converter.precision == "int8" else "fp32"
        return share * low + (1 - share) * _RELATIVE_COST[rest]

    @property
    def price(self) -> float:
        return self.milliseconds or self.estimated_cost

    def verify(self, cases: Sequence[Case], limit: float | None) -> Check:
        """Compare with the source model. Raises `Mismatch` past the limit."""
        on_host, by = self.converter.target.on_host, self.backend.description
        # Before any layer is kept, since keeping layers could hide a runtime's bug.
        if on_host and self.converter.precision != "fp32" and not self.kept:
            self._emulated(cases, limit)
        return compare(self.infer, cases, limit, "executed" if on_host else "emulated", by)

    def _emulated(self, cases: Sequence[Case], limit: float | None) -> list[Case]:
        """The cases with the emulator's outputs as expected. The runtime must match them."""
        if self._held is not None:
            return self._held
        precision, runs = self.converter.precision, 1
        floor = limit if limit and limit != LIMITS[precision] else LEAST_TOLERANCE  # --tolerance
        emulated, twin = emulator.open_backend(self.bundle, Settings()), None
        if precision == "int8":
            twin = emulator.open_backend(self.bundle, Settings(), jittered=True).infer
            macs = sum(layer.macs for layer in self.bundle.manifest.layers)
            runs = int(np.clip(_DITHERING_EFFORT / (macs + 1), _FEWEST_RUNS, _MOST_RUNS))
        self._held = against_emulator(emulated.infer, twin, cases, floor, runs)
        try:
            if self.converter.target.on_host:
                compare(self.infer, self._held, None, "executed", self.backend.description)
        except Mismatch as mismatch:
            raise VerificationError(
                f"{self.backend.description} computes the {self.converter.label} graph differently "
                f"from the emulator: on {mismatch.case.name}, {mismatch.problem}, which is more "
                "than rounding explains. Try another --target or --precision."
            ) from None
        return self._held

    def set_probe(self, check: Check, cases: Sequence[Case]) -> Sequence[Case]:
        """Fix what later engines must match, and return the cases with those outputs.

        That is the emulator's result, or the source's where a limit holds a float graph to it.
        """
        if self.converter.precision != "fp32":
            held = self._emulated(cases, check.limit)
            if check.limit and self.converter.precision != "int8":
                held = [replace(x, expected=y.expected) for x, y in zip(held, cases, strict=True)]
            cases = held
        inputs, limit = self.bundle.probe(whole_model=True)[0], check.limit or LEAST_TOLERANCE
        self.bundle = with_stored_probe(self.bundle, cases[0], inputs, limit)
        return cases

    def adopt(self, folder: Path) -> Bundle:
        """Move it into the bundle that is being written."""
        self.release()
        for name in self.bundle.manifest.files:
            (self.bundle.path / name).replace(folder / name)
        return seal(folder, self.bundle.manifest)

    def release(self) -> None:
        if backend := self.__dict__.pop("backend", None):
            backend.close()

    def discard(self) -> None:
        self.release()
        shutil.rmtree(self.bundle.path)


def time_in_turns(candidates: Sequence[Candidate], cases: Sequence[Case]) -> None:
    """Set each one's `milliseconds`, if the target is at hand."""
    if not candidates[0].converter.target.on_host:
        return _time_on_device(candidates, cases)
    times = _rounds([each.backend for each in candidates], cases[-1])
    for candidate, milliseconds in zip(candidates, times, strict=True):
        candidate.milliseconds = milliseconds


def _time_on_device(candidates: Sequence[Candidate], cases: Sequence[Case]) -> None:
    for candidate in candidates:
        if candidate.milliseconds is None:
            candidate.set_probe(candidate.verify(cases, None), cases)
            try:
                backend = open_backend(candidate.bundle, Settings(cache=False))
            except PrerequisiteError as reason:
                return log.debug("Nothing is timed here: %s", reason)
            with closing(backend):
                (candidate.milliseconds,) = _rounds([backend], cases[-1])


def _rounds(backends: Sequence[Backend], case: Case) -> list[float]:
    """The lower quartile, since noise only ever adds time."""
    times: list[list[float]] = [[] for _ in backends]
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and sum(map(sum, times)) >= _TIMING_S * len(times):
            break
        for backend, seconds in zip(backends, times, strict=True):
            for _ in range(2):  # the first refills the caches
                start = time.perf_counter()
                backend.infer(case.feeds)
            seconds.append(time.perf_counter() - start)
    return (1000 * np.percentile(times, 25, axis=1)).tolist()
