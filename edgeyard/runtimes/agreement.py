"""How far outputs lie from those expected. Export and every new engine use this one measure."""

import math

import numpy as np

from edgeyard.bundle import Tensors

# Relative L2 error.
LIMITS = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2, "int8": 5e-2}
# Near-ties flip an argmax at any precision.
SMALLEST_WHOLE_NUMBER_LIMIT = 1e-3


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2 error, or for whole numbers the share that differ. Infinite if not finite."""
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    difference = np.linalg.norm(np.subtract(actual, expected, dtype=np.float64).ravel())
    size = np.linalg.norm(expected.astype(np.float64).ravel())
    return float(difference / size) if size else math.inf if difference else 0.0


def errors(actual: Tensors, expected: Tensors) -> dict[str, float]:
    return {name: error(actual[name], array) for name, array in expected.items()}


def disagreement(actual: Tensors, expected: Tensors, limit: float) -> str | None:
    """What is wrong with the first output that is outside the limit."""
    for name, array in expected.items():
        whole = array.dtype.kind != "f"
        allowed = max(limit, SMALLEST_WHOLE_NUMBER_LIMIT) if whole else limit
        if (found := error(actual[name], array)) <= allowed:
            continue
        if actual[name].shape != array.shape:
            return f"'{name}' has shape {actual[name].shape} in place of {array.shape}"
        if whole:
            return f"{found:.2%} of '{name}' differs (limit {allowed:.2%})"
        if not np.isfinite(actual[name]).all():
            return f"'{name}' is not finite"
        return f"'{name}' has a relative L2 error of {found:.2g} (limit {allowed:.2g})"
    return None
