"""Taking the FP32 bundle to the precision that was asked for."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import Bundle, Tensors
from edgeyard.calibration.converters import (
    Bf16Converter,
    Fp16Converter,
    Fp32Converter,
    Int8Converter,
    PrecisionConverter,
)
from edgeyard.calibration.float_sessions import float_session
from edgeyard.calibration.int8 import Quantiser
from edgeyard.calibration.layers import find_layers
from edgeyard.compression.approximations import Approximation, approximations_of
from edgeyard.data import frames
from edgeyard.data.synthetic import is_synthetic
from edgeyard.errors import (
    InconclusiveError,
    VerificationError,
)
from edgeyard.exporters.compiling import VariantJob
from edgeyard.exporters.search.fastest import CandidateResult, OverBudget, Search
from edgeyard.exporters.wish import Wish
from edgeyard.manifest import Verification
from edgeyard.passes.core import cost
from edgeyard.runtimes.static_stage import StaticStage
from edgeyard.tasks import frame_task, task_for
from edgeyard.tasks.base import Inputs, Task
from edgeyard.tasks.metrics.agreement import LIMITS
from edgeyard.tasks.settings import adjusted
from edgeyard.verification.compare import Case, compare
from edgeyard.verification.evaluator import Evaluator
from edgeyard.verification.layers import first_diverging_layer
from edgeyard.verification.splits import Part, split

log = logging.getLogger("edgeyard")
# The MACs that one pass over the calibration samples may take, and bounds on their number.
CALIBRATION_EFFORT, FEWEST_CALIBRATED, MOST_CALIBRATED = 1e12, 32, 256
# The folds are checked by themselves first, so that a budget cannot hide a wrong one.
_FOLDS_LIMIT = 10 * LIMITS["fp32"]
_SLOW_RESIZING = ("area", "pillow-bilinear", "pillow-bicubic")
_FLOATS: dict[str, type[PrecisionConverter]] = {
    "fp32": Fp32Converter,
    "fp16": Fp16Converter,
    "bf16": Bf16Converter,
}


def set_precision(
    wish: Wish, base: Bundle, model: ir.Model, cases: Sequence[Case]
) -> tuple[Bundle, ir.Model, Sequence[Case]]:
    """Returns the verified bundle, its graph, and the cases that its compiled form must match."""
    with TemporaryDirectory(prefix=".", dir=base.path) as scratch:
        run = _Run(wish, base, model, cases, Path(scratch))
        try:
            verdict = run.search.fastest(
                [each for name in run.offered() for each in run.ways(name)]
            )
        except OverBudget as failure:
            raise VerificationError(_explain(failure.verdict, wish.tolerance)) from None
        verdict = run.with_quick_resizing(verdict)
        assert verdict.check is not None
        cases = verdict.candidate.set_probe(verdict.check, cases)
        chosen, evaluate = verdict.candidate, run.search.evaluate if run.search.evaluator else None
        graph = chosen.converter, chosen.kept, chosen.reduced.share
        job = VariantJob(*graph, evaluate, cases[0], chosen.bundle.manifest, base.path)
        variants = wish.target.add_variants(job)
        bundle = verdict.candidate.adopt(base.path)
    verification = Verification(
        checks=(verdict.check, run.folds),
        accuracy=verdict.accuracy,
        not_checked=variants.not_checked,
    )
    results = {
        "verification": verification,
        "attempts": tuple(run.search.attempts),
        **variants.manifest_fields,
    }
    manifest = bundle.manifest.model_copy(update=results)
    return replace(bundle, manifest=manifest), verdict.candidate.reduced.model, cases


class _Run:
    """The data of one export, and the ways to reduce its graph."""

    def __init__(
        self, wish: Wish, base: Bundle, model: ir.Model, cases: Sequence[Case], scratch: Path
    ) -> None:
        self._wish, self._model, self._cases, self._task = wish, model, cases, task_for(base)
        wish.budget.check_names(self._task)
        self._static = StaticStage(base) if base.manifest.static_inputs else None
        most = CALIBRATION_EFFORT / max(1, cost.measure(model.graph).macs)
        self._most = int(np.clip(most, FEWEST_CALIBRATED, MOST_CALIBRATED))
        exact = float_session(model.clone())
        by = f"{exact.description} (FP32, before reducing)"
        limit = max(wish.tolerance or 0, _FOLDS_LIMIT)
        self.folds = compare(exact.infer, cases, limit, "executed", by)
        self._calibration = self._tested = evaluator = None
        self._doubt = "it needs --data"
        if wish.data:
            log.info("Reading the data")
            parts = split(
                wish.data, wish.eval_data, self._task, wish.extras, not wish.budget.unlimited
            )
            self._calibration, self._tested = parts
            self._doubt = "there are no samples to test it on"
        if self._tested:
            log.info("Scoring FP32 on %d samples", len(self._tested.indices))
            evaluator = Evaluator(
                self._task,
                self._tested,
                lambda x: exact.infer(self._preprocess(x)),
                wish.budget,
                scratch,
                _excuse_for_labels(wish, base),
                needs_objects=not base.manifest.model.untrained,
            )
            self._doubt = evaluator.shortfall() or ""
        self._measured = not self._doubt and not wish.budget.lifted
        if wish.budget.unlimited and wish.data:
            self._doubt = ""
        self.search = Search(
            base,
            cases,
            self._preprocess,
            evaluator,
            not self._doubt,
            wish.tolerance,
            wish.float_share,
            scratch,
        )

    def _preprocess(self, inputs: Inputs, task: Task | None = None) -> Tensors:
        feeds = (task or self._task).preprocess(inputs)
        return self._static(feeds) if self._static else feeds

    def _feeds(self, part: Part | None) -> Iterator[Tensors]:
        return (self._preprocess(each.inputs) for each in (part.read(self._most) if part else ()))

    def _all_feeds(self) -> Iterator[Tensors]:
        """Nothing is fitted to these. They show where a short float overflows."""
        yield from (case.feeds for case in reversed(self._cases))
        yield from (x for part in (self._calibration, self._tested) for x in self._feeds(part))

    def offered(self) -> list[str]:
        wish = self._wish
        if wish.precision == "int8" and self._doubt:
            raise InconclusiveError(
                f"INT8 is inconclusive, so no bundle was written: {self._doubt}. Give more frames "
                "to --data or --eval-data, or take it untested with --max-drop none."
            )
        if wish.precision != "auto":
            return [wish.precision]
        usual, *others = wish.target.precisions
        obstacles = {name: self._doubt for name in others if self._doubt and name != "fp32"}
        if "int8" in others and not find_layers(self._model.graph):
            obstacles["int8"] = "the model has no layer for it"
        if "bf16" in others and wish.target.why_unavailable("bf16"):
            obstacles["bf16"] = "this CPU lacks it"
        for name, obstacle in obstacles.items():
            self.search.skip(name, f"not tried: {obstacle}")
        return [usual, *(name for name in others if name not in obstacles)]

    def ways(self, precision: str) -> Iterator[PrecisionConverter]:
        target, automatic = self._wish.target, self._wish.precision == "auto"
        if precision != "int8":
            yield _FLOATS[precision](self._model, target, self._all_feeds, self._cases[0].rules)
            return
        assert self._calibration is not None
        samples = min(self._most, len(self._calibration.indices))
        feeds = partial(self._feeds, self._calibration)
        floats = target.int8.floats if automatic else target.int8.floats[:1]
        floats = tuple(kind for kind in floats if not target.why_unavailable(kind))
        forms: list[Approximation] = [(self._model, ())]
        # Only a measured gain and a measured cost can justify these.
        if automatic and target.on_host and self._measured:
            log.info("Looking for leaner forms")
            forms += approximations_of(self._model, feeds, samples)
        for model, names in forms:
            log.info("Calibrating %s on %d samples", ", ".join(["int8", *names]), samples)
            quantiser = Quantiser(model, target.int8, feeds, self._cases[0].rules)
            yield from (Int8Converter(quantiser, target, feeds, kind, names) for kind in floats)

    def with_quick_resizing(self, verdict: CandidateResult) -> CandidateResult:
        """For a small model, resizing a frame as in training can take as long as the graph."""
        candidate, evaluator, wish = verdict.candidate, self.search.evaluator, self._wish
        spec = candidate.bundle.manifest.task
        if not (spec and evaluator and self._measured and wish.may_resize_quickly):
            return verdict
        assert self._tested is not None
        shape = next(self._tested.read(1)).inputs["image"].shape
        place = frames.placement(shape, spec.frame)
        resized = shape[:2] != (place.height, place.width)
        if not resized or spec.frame.interpolation not in _SLOW_RESIZING:
            return verdict  # frames that need no resizing would test nothing
        quick = frame_task(adjusted(spec, {"interpolation": "quick"}), candidate.bundle.file)
        accuracy, problem = self.search.evaluate(
            candidate.infer, partial(self._preprocess, task=quick)
        )
        self.search.record(candidate, problem or "holds", accuracy, ", quick resizing")
        if problem:
            return verdict
        forms = (*candidate.converter.approximations, "quick resizing")
        manifest = candidate.bundle.manifest.model_copy(
            update={"task": quick.spec, "approximations": forms}
        )
        candidate.bundle = replace(candidate.bundle, manifest=manifest)
        return replace(verdict, accuracy=accuracy)


def _excuse_for_labels(wish: Wish, base: Bundle) -> str | None:
    """Why it would be no fault of the user's if FP32 failed the labels."""
    if base.manifest.model.untrained:
        return "the model is untrained"
    if (tested := wish.eval_data or wish.data) and is_synthetic(tested):
        return "the scenes are synthetic"
    return "the budget is lifted" if wish.budget.unlimited else None


def _explain(verdict: CandidateResult, tolerance: float | None) -> str:
    converter, mismatch = verdict.candidate.converter, verdict.mismatch
    if mismatch and isinstance(converter, Fp16Converter):
        full, half = converter.in_range[0], verdict.candidate.reduced.model
        layer = first_diverging_layer(full, half, mismatch.case.feeds, tolerance or LIMITS["fp16"])
        step = (
            "Use --precision fp32, rescale" if "fp32" in converter.target.precisions else "Rescale"
        )
        return (
            f"{mismatch} In FP16 it first diverged at {layer or 'its outputs'}. {step} that layer, "
            "raise --tolerance, or give --data enough frames for the budget to judge by."
        )
    lead = mismatch or f"{converter.label} misses the budget: {verdict.problem}."
    limit = "--tolerance" if mismatch else "--max-drop"
    if "objects lost" in (verdict.problem or ""):
        limit += " and --max-lost"
    if not (sensitivities := converter.sensitivities()):
        return f"{lead} Raise {limit}, or use another --target."
    worst = max(sensitivities, key=lambda each: each.error)
    return (
        f"{lead} The most sensitive layer is {worst.names[0]}, and keeping such layers in a higher "
        f"precision did not help. Use a higher --precision, or raise {limit}."
    )
