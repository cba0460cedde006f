"""The approximations of a graph that `--precision auto` tries."""

from collections.abc import Iterator

import onnx_ir as ir

from edgeyard.calibration.float_sessions import Feeds
from edgeyard.compression.cascaded_upsampling import cascade_upsampling
from edgeyard.compression.low_rank import factorise
from edgeyard.compression.rounded_offsets import round_offsets
from edgeyard.passes.core.manager import PassManager

_STEPS_PER_PIXEL = (2, 4)
Approximation = tuple[ir.Model, tuple[str, ...]]


def approximations_of(model: ir.Model, feeds: Feeds, samples: int) -> Iterator[Approximation]:
    """Yield approximated copies of the model, each with the names of the changes made to it."""
    base = model.clone()
    counts = {
        "low-rank factorisation": factorise(base, feeds, samples),
        "cascaded upsampling": PassManager(base).apply(cascade_upsampling),
    }
    names = tuple(f"{count} {what}{'s' * (count > 1)}" for what, count in counts.items() if count)
    rounded = False
    for steps in _STEPS_PER_PIXEL:
        if rounded := bool(PassManager(copy := base.clone()).apply(round_offsets(steps))):
            yield copy, (*names, f"offsets rounded to 1/{steps} pixel")
    if names and not rounded:
        yield base, names
