"""A verdict in sentences and tables, for the terminal, Markdown, JUnit and the report."""

from dataclasses import dataclass

from edgeyard.benchmarks.gate.verdict import Limit, RunSummary, Verdict
from edgeyard.benchmarks.profile.records import Block
from edgeyard.manifest import UNTRAINED


@dataclass(frozen=True)
class TextTable:
    """Cells as text. The columns after the first `text_columns` hold numbers."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: int = 1


def headline(verdict: Verdict) -> str:
    """The verdict and its reason, in one sentence."""
    missed = sum(not limit.met for limit in verdict.limits)
    limits = f"{missed} of {len(verdict.limits)} limits not met, and " if missed else ""
    return f"{verdict.verdict.capitalize()}: {limits}{latency(verdict)}"


def latency(verdict: Verdict) -> str:
    """The change in latency and its interval, against the margin."""
    bounds = " to ".join(f"{ratio - 1:+.1%}" for ratio in verdict.interval or ())
    spread = f"{verdict.confidence:.0%} interval {bounds}" if bounds else "no interval"
    place = {"pass": "within", "regression": "beyond", "inconclusive": "not clear of"}
    return (
        f"latency {verdict.ratio - 1:+.1%} ({spread}, {verdict.rounds} rounds) is "
        f"{place[verdict.latency]} the margin of {100 * verdict.margin:g}%"
    )


def limit_row(limit: Limit) -> tuple[str, str, str, str]:
    """A limit's name, what it allows, what was measured, and whether it was met."""
    return (
        limit.name,
        f"{'at least' if limit.at_least else 'at most'} {limit.limit:g}",
        f"not measured: {limit.reason}" if limit.measured is None else f"{limit.measured:.5g}",
        "met" if limit.met else "NOT MET",
    )


def tables(verdict: Verdict) -> list[TextTable]:
    """The two bundles, and if there are any, the blocks that grew and the limits."""
    sides = [_side_row("Baseline", verdict.baseline), _side_row("Candidate", verdict.candidate)]
    grew = [_growth_row(pair.baseline, pair.candidate) for pair in verdict.grew]
    found = [
        TextTable(("Side", "Bundle", "Runtime", "p10 ms", "Nodes", "MACs"), sides, 3),
        TextTable(("Block that grew", "ms", "Nodes", "MACs"), grew),
        TextTable(("Limit", "Allowed", "Found", "Result"), [*map(limit_row, verdict.limits)], 4),
    ]
    return [table for table in found if table.rows]


def notes(verdict: Verdict) -> list[str]:
    """The verdict's notes, and a warning if the model is untrained."""
    return [*verdict.notes, *([UNTRAINED] if verdict.candidate.model.untrained else [])]


def _side_row(role: str, side: RunSummary) -> tuple[str, ...]:
    name = side.name + (" (stored)" if side.stored else "")
    threads = f", {side.threads} threads" if side.threads else ""
    counts = ("" if count is None else f"{count:,}" for count in (side.nodes, side.macs))
    return role, name, f"{side.runtime}, {side.precision}{threads}", f"{side.ms:.3f}", *counts


def _growth_row(old: Block, new: Block) -> tuple[str, ...]:
    ms = "" if new.ms is None else f"{old.ms or 0:.3f} -> {new.ms:.3f}"
    counts = f"{old.nodes} -> {new.nodes}", f"{old.macs:,} -> {new.macs:,}"
    return new.name, ms, *(counts if new.nodes else ("", ""))
