"""What a target's compile step takes and gives."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from edgeyard.bundle import Bundle
from edgeyard.errors import needs_extra
from edgeyard.manifest import Check
from edgeyard.runtimes.target import Target
from edgeyard.verification.compare import Case

# The CPU targets compile as they load, which verification has done.
_STEPS = {
    "tensorrt": "edgeyard.targets.tensorrt.compile:compile_bundle",
    "oak": "edgeyard.targets.oak.compile:compile_bundle",
}


@dataclass(frozen=True)
class Job:
    """A verified graph in a bundle that is not yet published. The step adds its files there."""

    bundle: Bundle
    model: ir.Model
    target: Target
    cases: Sequence[Case]


@dataclass(frozen=True)
class Compiled:
    facts: dict[str, int | str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    not_checked: tuple[str, ...] = ()


def compile_step(target: Target) -> Callable[[Job], Compiled]:
    if target.name not in _STEPS:
        return lambda job: Compiled()
    with needs_extra(target.name):
        return pkgutil.resolve_name(_STEPS[target.name])
