"""Finding the fastest graph, among those on offer, that holds the budget."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgeyard.bundle import Bundle, Tensors
from edgeyard.calibration.converters import PrecisionConverter
from edgeyard.calibration.sensitivity import rank_by_benefit
from edgeyard.errors import CompileError, VerificationError
from edgeyard.exporters.search.candidates import Candidate, time_in_turns
from edgeyard.manifest import Accuracy, Attempt, Check
from edgeyard.passes.core import cost
from edgeyard.tasks.base import Inputs
from edgeyard.tasks.metrics.agreement import LIMITS
from edgeyard.verification.budget import excess
from edgeyard.verification.compare import Case, Evaluate, Mismatch
from edgeyard.verification.evaluator import Evaluator, NotFinite

log = logging.getLogger("edgeyard")
# Each repair keeps enough layers to leave this share of the squared error.
_LEFT_OF_THE_ERROR = (0.5, 0.2, 0.05, 0.01, 1e-3, 1e-4, 1e-6)
# A further test is worth this share of the MACs.
_WORTH_BISECTING, _MOST_BISECTIONS = 0.08, 3


@dataclass(frozen=True)
class CandidateResult:
    candidate: Candidate
    check: Check | None = None
    accuracy: Accuracy | None = None
    problem: str | None = None
    mismatch: Mismatch | None = None
    # The runtime computes this graph wrongly, which keeping more layers would only hide.
    fault: VerificationError | None = None


class OverBudget(Exception):
    """Holds the verdict on the last reducer to fail, from before any repair."""

    def __init__(self, verdict: CandidateResult) -> None:
        self.verdict = verdict


@dataclass
class Search:
    base: Bundle
    cases: Sequence[Case]
    preprocess: Callable[[Inputs], Tensors]
    evaluator: Evaluator | None
    # Whether the budget bounds the answers well enough to stand in for a limit on the tensors.
    conclusive: bool
    tolerance: float | None
    float_share: float
    scratch: Path
    attempts: list[Attempt] = field(default_factory=list)

    def fastest(self, converters: Sequence[PrecisionConverter]) -> CandidateResult:
        """Test from the fastest on. Retry one that fails with more layers in a higher precision."""
        racing = len(converters) > 1
        waiting = [first for each in converters if (first := self._first(each, racing))]
        repairs = {first.converter: self._repairs(first) for first in waiting}
        failures: dict[PrecisionConverter, CandidateResult] = {}
        if racing:
            log.info("Timing %d graphs", len(waiting))
            time_in_turns(waiting, self.cases)
        # For each reducer, the last graph that failed.
        failed: dict[PrecisionConverter, Candidate] = {}
        while True:
            waiting.sort(key=lambda each: each.price)
            verdict = self._test(candidate := waiting.pop(0))
            if not verdict.problem:
                break
            if verdict.fault and not waiting:
                raise verdict.fault
            self.record(candidate, verdict.problem, verdict.accuracy)
            failures.setdefault(candidate.converter, verdict)
            failed[candidate.converter] = candidate
            if not verdict.fault and (repaired := self._next(repairs[candidate.converter])):
                waiting.append(repaired)
                if racing:
                    self._time_beside(repaired, candidate)
            candidate.discard()
            if not waiting:
                raise OverBudget(failures[candidate.converter])
        if candidate.converter in failed and candidate.converter.precision == "int8":
            verdict = self._with_fewer_kept(verdict, failed[candidate.converter], racing)
        self.record(verdict.candidate, "holds", verdict.accuracy)
        for slower in waiting:
            self.record(slower, "slower, so not tested")
            slower.discard()
        return verdict

    def skip(self, precision: str, reason: str) -> None:
        self.attempts.append(Attempt(precision=precision, kept=0, reduced_share=0, outcome=reason))

    def _first(self, converter: PrecisionConverter, racing: bool) -> Candidate | None:
        kept: list[str] = []
        if self.float_share and converter.precision == "int8":
            left = self.float_share * cost.measure(converter.model.graph).macs
            for sensitivity in rank_by_benefit(converter.sensitivities()):
                if sensitivity.macs <= left:
                    kept, left = [*kept, *sensitivity.names], left - sensitivity.macs
        try:
            candidate = Candidate(self.base, converter, kept, self.scratch)
            candidate.infer(self.cases[0].feeds)
        except (CompileError, VerificationError) as error:
            if not racing or converter.precision == "fp32":
                raise
            self.skip(converter.label, f"failed: {error}")
            return None
        return candidate

    def _next(self, candidates: Iterable[Candidate]) -> Candidate | None:
        """The first that the runtime takes. It may refuse one mix of precisions and not another."""
        for candidate in candidates:
            try:
                candidate.infer(self.cases[0].feeds)
            except CompileError as error:
                self.record(candidate, f"failed: {error}")
                candidate.discard()
            else:
                return candidate
        return None

    def _test(self, candidate: Candidate) -> CandidateResult:
        converter = candidate.converter
        log.info("Testing %s, with %d layers kept", converter.label, len(candidate.kept))
        exact = converter.precision == "fp32"
        limit = self.tolerance or (
            None if self.conclusive and not exact else LIMITS[converter.precision]
        )
        try:
            check = candidate.verify(self.cases, limit)
        except Mismatch as mismatch:
            return CandidateResult(candidate, problem=mismatch.problem, mismatch=mismatch)
        except VerificationError as fault:
            return CandidateResult(candidate, problem=f"failed: {fault}", fault=fault)
        if exact or not self.evaluator:
            return CandidateResult(candidate, check)
        return CandidateResult(candidate, check, *self.evaluate(candidate.infer))

    def evaluate(
        self, infer: Evaluate, preprocess: Callable[[Inputs], Tensors] | None = None
    ) -> tuple[Accuracy | None, str | None]:
        """What that graph costs on the held-out samples, and any way it breaks the budget."""
        assert self.evaluator is not None
        try:
            accuracy = self.evaluator.evaluate(lambda x: infer((preprocess or self.preprocess)(x)))
        except NotFinite as error:
            return None, str(error)
        return accuracy, excess(accuracy)

    def _with_fewer_kept(
        self, best: CandidateResult, failed: Candidate, racing: bool
    ) -> CandidateResult:
        """Bisect between a repair that holds and the one before it, while much work is at stake."""
        for _ in range(_MOST_BISECTIONS):
            holding = best.candidate
            count = (len(failed.kept) + len(holding.kept)) // 2
            at_stake = failed.reduced.share - holding.reduced.share
            if count == len(failed.kept) or at_stake < _WORTH_BISECTING:
                break
            between = Candidate(self.base, holding.converter, holding.kept[:count], self.scratch)
            if not (candidate := self._next([between])):
                break
            if racing:
                self._time_beside(candidate, holding)
            if candidate.price >= holding.price:
                candidate.discard()
                break
            verdict = self._test(candidate)
            if verdict.problem:
                failed = candidate
            else:
                best, verdict = verdict, best
            self.record(verdict.candidate, verdict.problem or "holds, but slower", verdict.accuracy)
            verdict.candidate.discard()
        return best

    def _repairs(self, first: Candidate) -> Iterator[Candidate]:
        """With ever more of its sensitive layers in a higher precision."""
        if not (sensitivities := first.converter.sensitivities()):
            return
        ranked = rank_by_benefit(sensitivities)
        left = np.cumsum([each.error for each in reversed(ranked)])[::-1]
        counts = {int((left > share * left[0]).sum()) for share in _LEFT_OF_THE_ERROR}
        for count in sorted(counts - {0, len(ranked)}):
            kept = dict.fromkeys([*first.kept, *(n for each in ranked[:count] for n in each.names)])
            yield Candidate(self.base, first.converter, kept, self.scratch)

    def _time_beside(self, candidate: Candidate, known: Candidate) -> None:
        """As a ratio to one that was timed with the others, since the machine's pace drifts."""
        earlier = known.milliseconds
        time_in_turns([candidate, known], self.cases)
        if earlier and candidate.milliseconds and known.milliseconds:
            candidate.milliseconds *= earlier / known.milliseconds
            known.milliseconds = earlier

    def record(
        self, candidate: Candidate, outcome: str, accuracy: Accuracy | None = None, also: str = ""
    ) -> None:
        estimated = not candidate.converter.target.on_host and candidate.milliseconds is None
        attempt = Attempt(
            precision=candidate.converter.label + also,
            kept=len(candidate.kept),
            reduced_share=candidate.reduced.share,
            milliseconds=candidate.milliseconds,
            estimated_cost=candidate.estimated_cost if estimated else None,
            accuracy=accuracy,
            outcome=outcome,
        )
        self.attempts.append(attempt)
