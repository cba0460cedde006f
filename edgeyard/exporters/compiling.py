"""What export gives to a target's own steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from edgeyard.bundle import Bundle
from edgeyard.calibration.converters import PrecisionConverter
from edgeyard.manifest import Accuracy, Manifest
from edgeyard.runtimes.target import Target
from edgeyard.verification.compare import Case, Evaluate


@dataclass(frozen=True)
class CompileJob:
    """A verified graph in a bundle that is not yet published. The step adds its files there."""

    bundle: Bundle
    model: ir.Model
    target: Target
    # The probe, then the user's samples, each with the outputs that the compiled form must match.
    cases: Sequence[Case]


@dataclass(frozen=True)
class VariantJob:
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
