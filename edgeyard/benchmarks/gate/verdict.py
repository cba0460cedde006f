"""The file that `edgeyard check --json` writes."""

import statistics

from pydantic import Field

from edgeyard.benchmarks.gate.interval import CONFIDENCE, Decision
from edgeyard.benchmarks.profile.records import Block
from edgeyard.benchmarks.result_files import ResultFile
from edgeyard.benchmarks.results import Amount, Environment
from edgeyard.errors import InconclusiveError, VerificationError
from edgeyard.manifest import Origin, Record


class RunSummary(Record):
    """One side."""

    name: str
    stored: bool
    model: Origin
    bundle_id: str | None = None
    graph_sha256: str
    precision: str
    runtime: str
    threads: int | None
    # A frame's time in each round.
    rounds_ms: tuple[Amount, ...] = Field(min_length=1)
    stages_ms: dict[str, Amount]
    nodes: int | None = None
    macs: int | None = None

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds_ms)


class Limit(Record):
    name: str
    limit: float
    at_least: bool = False
    measured: float | None = None
    # Why it was not measured.
    reason: str | None = None
    met: bool


class Growth(Record):
    baseline: Block
    candidate: Block


class Verdict(ResultFile):
    format: str = "edgeyard-check"
    environment: Environment
    # A limit that is not met makes this a regression, whatever the `latency`.
    verdict: Decision
    latency: Decision
    margin: Amount
    # The candidate's time over the baseline's: the median of the rounds, and its interval.
    ratio: Amount
    interval: tuple[Amount, Amount] | None
    confidence: float = CONFIDENCE
    baseline: RunSummary
    candidate: RunSummary
    limits: tuple[Limit, ...] = ()
    grew: tuple[Growth, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def rounds(self) -> int:
        return len(self.candidate.rounds_ms)

    @property
    def exit_status(self) -> int:
        failures = {"regression": VerificationError, "inconclusive": InconclusiveError}
        return failures[self.verdict].exit_status if self.verdict in failures else 0
