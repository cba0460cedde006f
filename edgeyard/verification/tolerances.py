"""Setting how far a runtime may be from the expected outputs, part by part."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgeyard.manifest import OutputPart, OutputRule
from edgeyard.tasks.metrics.agreement import LIMITS, part_errors, part_name, select
from edgeyard.verification.compare import Case, Evaluate

PartErrors = Mapping[str, np.ndarray]
# A device rounds inside operators too, which the emulator does not show.
LEAST_TOLERANCE = LIMITS["fp16"]
# Two runtimes that round differently are up to √2 times as far apart as each is from FP32.
_MARGIN = 1.5
# The share of a dead output's error that a tolerance may reach.
_DEAD_SHARE = 0.6
# Below this, a right runtime's scores cannot be told from zero.
_RESOLUTION = {"fp32": 1e-6, "reduced": 1e-3}


def against_emulator(emulate: Evaluate, cases: Sequence[Case], floor: float) -> list[Case]:
    """The cases with the emulator's outputs as those expected, and what rounding may add to them.

    One sample shows little of that, so the probe is pooled with its like, and the user's together.
    """
    probe, *users = cases
    held = []
    for group, count in (([probe, *probe.similar], 1), (users, len(users))):
        outputs = [emulate(case.feeds) for case in group]
        errors = [
            part_errors(y, x.expected, probe.rules) for y, x in zip(outputs, group, strict=True)
        ]
        for case, emulated, own in zip(group[:count], outputs, errors, strict=False):
            noise = {name: np.fmax(own[name], _pooled([x[name] for x in errors])) for name in own}
            held.append(replace(allowing(case, noise, floor), expected=emulated))
    return held


def allowing(case: Case, noise: PartErrors, floor: float) -> Case:
    """The case with a tolerance for each part: the error of its rounding, with a margin."""
    rules = dict(case.rules)
    for name, rule in case.rules.items():
        parts = []
        for part, error in zip(rule.parts, noise[name], strict=True):
            # The error of a few values varies more from run to run.
            values = max(1, select(case.expected[name], rule, part).size)
            margin = _MARGIN * (1 + 2 / math.sqrt(values))
            parts.append(_with_tolerance(part, max(floor, margin * min(error, 1e6))))
        rules[name] = rule.model_copy(update={"parts": tuple(parts)})
    return replace(case, rules=rules)


def excluding_dead(probe: Case, limit: float, precision: str) -> tuple[Case, list[str]]:
    """The probe with each tolerance so narrow that zeros fail, and so does a constant if it can.

    Also returns the parts that are too near zero on the probe for any tolerance to do that.
    """
    resolution = _RESOLUTION["fp32" if precision == "fp32" else "reduced"]
    rules, silent = dict(probe.rules), []
    for name, rule in probe.rules.items():
        parts = []
        for index, part in enumerate(rule.parts):
            zeros, constant = (_DEAD_SHARE * x for x in _dead_errors(probe, name, rule, index))
            tolerance = part.tolerance or max(limit, probe.floor)
            if zeros < resolution:
                silent += [part_name(name, rule, part)] * (not part.centred)
            else:
                tolerance = min(tolerance, zeros)
            # An output that hardly varies is as near to a constant as rounding leaves it.
            if constant > max(resolution, tolerance / _MARGIN):
                tolerance = min(tolerance, constant)
            parts.append(_with_tolerance(part, tolerance))
        rules[name] = rule.model_copy(update={"parts": tuple(parts)})
    return replace(probe, rules=rules), silent


def _dead_errors(probe: Case, name: str, rule: OutputRule, index: int) -> Iterator[float]:
    """The error of one part when it is all zeros, and when it is all its own mean."""
    together = [n for n, other in probe.rules.items() if n == name or other.ordered_by]
    expected, part = {n: probe.expected[n] for n in together}, rule.parts[index]
    values = select(expected[name], rule, part)
    for fill in (0, values.mean() if values.size else 0):
        dead = np.array(expected[name])
        for start, stop in part.channels or [(0, None)]:
            np.atleast_1d(dead)[(*[slice(None)] * rule.axis, slice(start, stop))] = fill
        yield float(part_errors({**expected, name: dead}, expected, probe.rules)[name][index])


def _pooled(errors: Sequence[np.ndarray]) -> np.ndarray:
    return np.sqrt(np.square(np.nan_to_num(errors, posinf=0)).mean(0))


def _with_tolerance(part: OutputPart, tolerance: float) -> OutputPart:
    return part.model_copy(update={"tolerance": float(f"{tolerance:.3g}")})
