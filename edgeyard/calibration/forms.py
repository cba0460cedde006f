"""Leaner forms of a graph that are close to it but not equal, for the budget to judge."""

from collections.abc import Iterator

import onnx_ir as ir

from edgeyard.calibration.cascades import cascades
from edgeyard.calibration.coarse_offsets import coarse_offsets
from edgeyard.calibration.factoring import factor
from edgeyard.calibration.probing import Feeds
from edgeyard.passes.contract import Journal

_STEPS_A_PIXEL = (2, 4)
Form = tuple[ir.Model, tuple[str, ...]]


def leaner_forms(model: ir.Model, feeds: Feeds, samples: int) -> Iterator[Form]:
    """Each with the names of what was done to it."""
    base = model.clone()
    counts = {
        "factored": factor(base, feeds, samples),
        "cascaded": Journal(base).apply(cascades),
    }
    names = tuple(f"{count} {what}" for what, count in counts.items() if count)
    rounded = False
    for steps in _STEPS_A_PIXEL:
        if rounded := bool(Journal(lean := base.clone()).apply(coarse_offsets(steps))):
            yield lean, (*names, f"offsets to 1/{steps} pixel")
    if names and not rounded:
        yield base, names
