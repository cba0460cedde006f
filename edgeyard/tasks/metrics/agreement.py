"""The one comparison of outputs with those expected: for export, the probe, engines and `eval`.

An output's `OutputRule` divides it into parts, and each part gets its own relative error.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.manifest import OutputPart, OutputRule, TensorSpec
from edgeyard.tasks.metrics.row_sets import match_rows

Rules = Mapping[str, OutputRule]
# The error that rounding to each precision may cause.
LIMITS = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2, "int8": 5e-2}
# Near-ties flip an argmax at any precision.
SMALLEST_WHOLE_NUMBER_LIMIT = 1e-3
# Most rows of a detector hold no object, and their class is a near-tie.
_CLASS_COLUMN_WEIGHT = 0.1
# A sigmoid turns a small error of its input into a larger relative one.
_SIGMOID_GAIN = 3
# A single score may be off by this many times the limit.
_SINGLE_SCORE_ALLOWANCE = 10
_WHOLE_OUTPUT = OutputRule()


def rules_of(outputs: Iterable[TensorSpec]) -> dict[str, OutputRule]:
    """Each output's rule, by its name in the graph."""
    return {spec.name: spec.rule or _WHOLE_OUTPUT for spec in outputs}


def select(array: np.ndarray, rule: OutputRule, part: OutputPart) -> np.ndarray:
    """The values of one part of an output."""
    if not part.channels:
        return array
    return array.take(np.concatenate([np.arange(*span) for span in part.channels]), rule.axis)


def error(actual: np.ndarray, expected: np.ndarray, part: OutputPart | None = None) -> float:
    """Relative L2 error, or for whole numbers the share that differ. Infinite if not finite."""
    part = part or _WHOLE_OUTPUT.parts[0]
    if actual.shape != expected.shape:
        return math.inf
    if not expected.size:
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    differences = np.subtract(actual, expected, dtype=np.float64)
    if part.whole:
        return _CLASS_COLUMN_WEIGHT * float(np.mean(np.abs(differences) >= 0.5))
    differences, expected = (centred(x, part) for x in (differences, expected))
    distance, size = (float(np.linalg.norm(np.ravel(x))) for x in (differences, expected))
    size = max(size, part.scale * math.sqrt(expected.size))
    relative = distance / size if size else math.inf if distance else 0.0
    if not part.bound:
        return relative
    # Values near zero are judged against their range, and many right scores hide no wrong one.
    largest = float(np.abs(differences).max()) / part.bound
    worst_score = largest / _SINGLE_SCORE_ALLOWANCE if part.bound <= 1 else 0
    return min(max(relative / _SIGMOID_GAIN, worst_score), largest)


def centred(values: np.ndarray, part: OutputPart) -> np.ndarray:
    """In float64, and less their mean if the part is one that leaves it out."""
    values = np.asarray(values, np.float64)
    return values - values.mean(part.centred, keepdims=True) if part.centred else values


def part_errors(actual: Tensors, expected: Tensors, rules: Rules) -> dict[str, np.ndarray]:
    """For each expected output, the error of each of its parts."""
    actual, expected = match_rows(actual, expected, rules)
    found = {}
    for name, wanted in expected.items():
        rule, given = rules.get(name, _WHOLE_OUTPUT), actual[name]
        found[name] = np.full(len(rule.parts), math.inf)
        for index, part in enumerate(rule.parts if given.shape == wanted.shape else ()):
            found[name][index] = error(select(given, rule, part), select(wanted, rule, part), part)
    return found


def errors(actual: Tensors, expected: Tensors, rules: Rules) -> dict[str, float]:
    """For each expected output, the error of its worst part."""
    return {name: float(x.max()) for name, x in part_errors(actual, expected, rules).items()}


def disagreement(actual: Tensors, expected: Tensors, limit: float, rules: Rules) -> str | None:
    """What is wrong with the first part that is outside its own tolerance, or else `limit`."""
    for name, found in part_errors(actual, expected, rules).items():
        rule, whole = rules.get(name, _WHOLE_OUTPUT), expected[name].dtype.kind != "f"
        for part, size in zip(rule.parts, found, strict=True):
            allowed = max(part.tolerance or limit, SMALLEST_WHOLE_NUMBER_LIMIT * whole)
            if size <= allowed:
                continue
            if math.isinf(size) and actual[name].shape != expected[name].shape:
                return f"'{name}' has shape {actual[name].shape} in place of {expected[name].shape}"
            if whole:
                return f"{size:.2%} of '{name}' differs (limit {allowed:.2%})"
            if not np.isfinite(actual[name]).all():
                return f"'{name}' is not finite"
            where = part_name(name, rule, part)
            return f"{where} has a relative error of {size:.2g} (limit {allowed:.2g})"
    return None


def part_name(name: str, rule: OutputRule, part: OutputPart) -> str:
    """As NumPy would index it, such as 'boxes'[:, 4:84]."""
    spans = [f"{start}:{stop}" for start, stop in part.channels]
    index = f"[{':, ' * rule.axis}{spans[0]}{' and more' * (len(spans) > 1)}]" if spans else ""
    return f"'{name}'{index}{' less its mean' * bool(part.centred)}"
