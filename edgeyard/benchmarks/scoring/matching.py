"""Finding the scores that belong to a bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edgeyard.benchmarks.results import BenchResult
from edgeyard.benchmarks.scoring.evaluate import ModelScores
from edgeyard.bundle import GRAPH, Bundle


@dataclass(frozen=True)
class BundleIdentity:
    """What identifies a bundle, as far as it or its stored result tells."""

    name: str
    # None in a result of version 1.
    bundle_id: str | None
    graph_sha256: str
    target: str
    precision: str
    # Whether it is old enough to have been scored in a file of version 1.
    predates_ids: bool

    @classmethod
    def of(cls, timed: Bundle | BenchResult) -> "BundleIdentity":
        """The identity of a bundle, or of the one that a result was measured on."""
        if isinstance(timed, BenchResult):
            facts = timed.graph_sha256, timed.target, timed.precision
            return cls(timed.bundle, timed.bundle_id, *facts, timed.bundle_id is None)
        manifest = timed.manifest
        facts = manifest.files[GRAPH], manifest.target, manifest.precision
        return cls(timed.name, manifest.id, *facts, manifest.format_version == 1)

    def may_differ_from(self, other: "BundleIdentity") -> bool:
        """Compare by id, or by name and target if one of them has no id."""
        if self.bundle_id and other.bundle_id:
            return self.bundle_id != other.bundle_id
        return (self.name, self.target) != (other.name, other.target)


def scores_of(
    bundle: BundleIdentity, rows: Sequence[ModelScores], others: Iterable[BundleIdentity]
) -> tuple[list[ModelScores], str | None]:
    """The rows that are this bundle's, and a note if they could not be matched by id.

    Version 1 gave only the graph's hash, which bundles with another task, fit or target share.
    Such a row counts only if its name agrees too, and no other row or bundle fits the hash.
    """
    if same := [row for row in rows if row.bundle_id and row.bundle_id == bundle.bundle_id]:
        return same, None
    alike = [row for row in rows if row.graph_sha256 == bundle.graph_sha256]
    if not alike or (bundle.bundle_id and all(row.bundle_id for row in alike)):
        return [], None
    expected = bundle.name, bundle.precision, None
    rivals = (x for x in others if x.graph_sha256 == bundle.graph_sha256)
    if (
        bundle.predates_ids
        and all((row.name, row.precision, row.bundle_id) == expected for row in alike)
        and all(row.scores == alike[0].scores for row in alike)
        and not any(map(bundle.may_differ_from, rivals))
    ):
        return alike, (
            f"The score of {bundle.name} was matched by its name and its graph's hash, since the "
            "file is of version 1. That cannot show a change of task, fit or target."
        )
    return [], (
        f"The score of {bundle.name} is ambiguous: a file of version 1 gives only the graph's "
        "hash, which bundles with another task, fit or target share. Measure it again."
    )
