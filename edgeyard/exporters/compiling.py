"""What export gives to a target's own steps, and what they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from edgeyard.bundle import Bundle
from edgeyard.calibration.converters import PrecisionConverter
from edgeyard.manifest import Accuracy, Check, Manifest
from edgeyard.runtimes.target import Target
from edgeyard.verification.compare import Case, Evaluate


@dataclass(frozen=True)
class Compiled:
    """What a target's step adds to the manifest."""

    # For `target_facts`.
    facts: dict[str, int | str] = field(default_factory=dict)
    # What was compiled, what was checked, and what could not be.
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    not_checked: tuple[str, ...] = ()
    manifest_fields: dict[str, Any] = field(default_factory=dict)


class _Job:
    def nothing(self) -> Compiled:
        """The result of a step that has nothing to add."""
        return Compiled()


@dataclass(frozen=True)
class CompileJob(_Job):
    """A verified graph in a bundle that is not yet published. The step adds its files there."""

    bundle: Bundle
    model: ir.Model
    target: Target
    # The probe, then the user's samples, each with the outputs that the compiled form must match.
    cases: Sequence[Case]


@dataclass(frozen=True)
class VariantJob(_Job):
    """The precision that export chose, from which a target may write further graphs to `folder`."""

    converter: PrecisionConverter
    # The layers kept in a higher precision, and the share of the MACs that is not.
    kept: Sequence[str]
    reduced_share: float
    # Scores a graph, and says how it misses the budget. None where there are no samples.
    evaluate: Callable[[Evaluate], tuple[Accuracy | None, str | None]] | None
    probe: Case
    manifest: Manifest
    folder: Path
