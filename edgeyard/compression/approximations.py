"""Leaner forms of a graph that are close to it but not equal, for the budget to judge."""

from collections.abc import Iterator

import onnx_ir as ir

from edgeyard.calibration.float_sessions import Feeds
from edgeyard.compression.cascaded_upsampling import cascade_upsampling
from edgeyard.compression.low_rank import factor
from edgeyard.compression.rounded_offsets import round_offsets
from edgeyard.passes.core.manager import PassManager

_STEPS_A_PIXEL = (2, 4)
Approximation = tuple[ir.Model, tuple[str, ...]]


def approximations_of(model: ir.Model, feeds: Feeds, samples: int) -> Iterator[Approximation]:
    """Each with the names of what was done to it."""
    base = model.clone()
    counts = {
        "factored": factor(base, feeds, samples),
        "cascaded": PassManager(base).apply(cascade_upsampling),
    }
    names = tuple(f"{count} {what}" for what, count in counts.items() if count)
    rounded = False
    for steps in _STEPS_A_PIXEL:
        if rounded := bool(PassManager(lean := base.clone()).apply(round_offsets(steps))):
            yield lean, (*names, f"offsets to 1/{steps} pixel")
    if names and not rounded:
        yield base, names
