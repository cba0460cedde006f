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
from typing import Any

import numpy as np

from edgeyard.bundle import GRAPH, PROBE, Bundle, Tensors, seal, write_probe
from edgeyard.calibration.reducers import Reducer
from edgeyard.errors import PrerequisiteError, VerificationError
from edgeyard.exporters.staging import save_graph
from edgeyard.manifest import Check
from edgeyard.passes import cost
from edgeyard.runtimes import agreement
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.runner import open_backend
from edgeyard.verification.compare import Case, compare

log = logging.getLogger("edgeyard")
# Two INT8 runs of one graph differ by about as much as each does from FP32.
_PROBE_MARGIN, _WIDEST_TOLERANCE = 2, 0.5
# What a MAC costs beside one in FP32, for a target that is not at hand.
_RELATIVE_COST = {"fp32": 1, "fp16": 0.5, "bf16": 0.5, "int8": 0.25}
_TIMING_S, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.7, 7, 200


class Candidate:
    def __init__(
        self, base: Bundle, reducer: Reducer, kept: Collection[str], scratch: Path
    ) -> None:
        self.reducer, self.kept = reducer, tuple(kept)
        self.reduced = reduced = reducer.convert(kept)
        folder, manifest = Path(mkdtemp(dir=scratch)), base.manifest
        files = dict(manifest.files)
        if reduced.model is not reducer.model or reducer.precision == "int8":
            save_graph(reduced.model, folder / GRAPH, manifest.model.untrained)
            del files[GRAPH]
        for name in files:
            shutil.copyfile(base.path / name, folder / name)
        changes = {
            "precision": reducer.precision,
            "floats": reducer.floats,
            "fp32_nodes": reduced.fp32_nodes,
            "approximations": reducer.forms,
            "kept_layers": self.kept,
            "layers": tuple(cost.layers(reduced.model.graph)),
            "files": files,
        }
        self.bundle = seal(folder, manifest.model_copy(update=changes))
        self.milliseconds: float | None = None

    @cached_property
    def backend(self) -> Backend:
        """The target itself on a CPU, and otherwise the emulator."""
        return open_backend(self.bundle, Settings(cache=False), not self.reducer.target.on_host)

    def infer(self, feeds: Tensors) -> Tensors:
        return self.backend.infer(feeds)

    @property
    def estimated_cost(self) -> float:
        low, share = _RELATIVE_COST[self.reducer.precision], self.reduced.share
        rest = self.reducer.floats if self.reducer.precision == "int8" else "fp32"
        return share * low + (1 - share) * _RELATIVE_COST[rest]

    @property
    def price(self) -> float:
        return self.milliseconds or self.estimated_cost

    def verify(self, cases: Sequence[Case], limit: float | None) -> Check:
        how: Any = "executed" if self.reducer.target.on_host else "emulated"
        return compare(self.infer, cases, limit, how, self.backend.description)

    def require_faithful(self, check: Check, cases: Sequence[Case]) -> None:
        """With no budget and no limit, this is what tells rounding from a runtime's fault."""
        with closing(open_backend(self.bundle, Settings(), emulate=True)) as emulator:
            emulated = compare(emulator.infer, cases, None, "emulated", emulator.description)
        for name, error in check.errors.items():
            if error > _PROBE_MARGIN * emulated.errors[name] + agreement.LIMITS["int8"]:
                raise VerificationError(
                    f"{check.by} gives '{name}' an error of {error:.2g}, where rounding explains "
                    f"{emulated.errors[name]:.2g}. Try another --target or --precision."
                )

    def set_probe(self, check: Check, cases: Sequence[Case]) -> Sequence[Case]:
        """Fix what later engines must match, and return the cases with those outputs.

        With no limit on the tensors, that is this graph's own result and not the source's.
        """
        manifest, tolerance = self.bundle.manifest, check.limit
        if tolerance is None:
            spread = min(_WIDEST_TOLERANCE, _PROBE_MARGIN * max(check.errors.values()))
            tolerance = max(agreement.LIMITS[manifest.precision], spread)
            cases = [replace(case, expected=self.backend.infer(case.feeds)) for case in cases]
        inputs = {**self.bundle.probe(whole_model=True)[0], **cases[0].feeds}
        write_probe(self.bundle.path, inputs, cases[0].expected)
        files = {name: digest for name, digest in manifest.files.items() if name != PROBE}
        changes: dict[str, Any] = {"tolerance": tolerance, "files": files}
        self.bundle = seal(self.bundle.path, manifest.model_copy(update=changes))
        return cases

    def adopt(self, folder: Path) -> Bundle:
        """Move it into the bundle that is being written."""
        self.release()
        for name in self.bundle.manifest.files:
            (self.bundle.path / name).replace(folder / name)
        untrained = self.bundle.manifest.model.untrained
        self.reducer.write_extras(folder, self.kept, lambda m, to: save_graph(m, to, untrained))
        return seal(folder, self.bundle.manifest)

    def release(self) -> None:
        if backend := self.__dict__.pop("backend", None):
            backend.close()

    def discard(self) -> None:
        self.release()
        shutil.rmtree(self.bundle.path)


def time_in_turns(candidates: Sequence[Candidate], cases: Sequence[Case]) -> None:
    """Set each one's `milliseconds`, if the target is at hand."""
    if not candidates[0].reducer.target.on_host:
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
