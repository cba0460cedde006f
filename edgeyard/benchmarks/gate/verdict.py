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
    """The baseline or the candidate, and its times."""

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
        """A frame's time: the median of the rounds."""
        return statistics.median(self.rounds_ms)


class Limit(Record):
    """An absolute limit on the candidate, and whether it was met."""

    name: str
    limit: float
    at_least: bool = False
    measured: float | None = None
    # Why it was not measured.
    reason: str | None = None
    met: bool


class Growth(Record):
    """A block that grew, as it is in each bundle."""

    baseline: Block
    candidate: Block


class Verdict(ResultFile):
    """What `check` returns: pass, regression or inconclusive, with the evidence."""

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
        """How many rounds were played."""
        return len(self.candidate.rounds_ms)

    @property
    def exit_status(self) -> int:
        """The command's exit status: 0, 1 or 3."""
        failures = {"regression": VerificationError, "inconclusive": InconclusiveError}
        return failures[self.verdict].exit_status if self.verdict in failures else 0
