"""Checking a backend against a bundle's probe."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgeyard.bundle import PROBE, Bundle, Tensors
from edgeyard.errors import VerificationError
from edgeyard.runtimes.backend import Backend
from edgeyard.tasks.metrics import agreement

# A uint8 input with no value above this is taken for a mask or ids, and is not dithered.
_LARGEST_LABEL = 16


def dithered(feeds: Tensors, runs: int) -> Iterator[Tensors]:
    """The inputs, then copies with a little gain and noise, so that each run rounds differently.

    In the mean of their outputs INT8's rounding cancels, and a fault stays.
    """
    yield feeds
    for seed in range(1, runs):
        random, changed = np.random.RandomState(seed), dict(feeds)
        gain = random.uniform(0.9, 1.1)  # or flat areas would round alike in every run
        for name, x in sorted(feeds.items()):
            noise = random.randint(-1, 2, x.shape)
            if x.dtype.kind == "f":
                changed[name] = np.asarray(x * (gain + noise / 128), x.dtype)
            elif x.dtype == np.uint8 and x.max(initial=0) > _LARGEST_LABEL:
                changed[name] = np.rint(x * gain + noise).clip(0, 255).astype(np.uint8)
        yield changed


def mean_of(outputs: Sequence[Tensors]) -> Tensors:
    """The mean of several runs' outputs. One run's keep their types."""
    if len(outputs) == 1:
        return outputs[0]
    return {
        name: np.asarray(np.mean([y[name] for y in outputs], 0, np.float32)) for name in outputs[0]
    }


def probe_problem(
    backend: Backend, bundle: Bundle, rules: agreement.Rules | None = None
) -> str | None:
    """How the backend's outputs for the bundle's probe differ from those stored, if too much."""
    (feeds, expected), manifest = bundle.probe(), bundle.manifest
    with np.load(bundle.file(PROBE)) as stored:
        runs = int(stored.get("runs", 1))
    actual = mean_of([*map(backend.infer, dithered(feeds, runs))])
    rules = rules or agreement.rules_of(manifest.outputs)
    return agreement.disagreement(actual, expected, manifest.tolerance, rules)


def require_probe(backend: Backend, bundle: Bundle, done: str) -> None:
    """Refuse to measure a backend whose answers are wrong. `done` is a word such as "timed"."""
    if problem := probe_problem(backend, bundle):
        raise VerificationError(
            f"{bundle.path} does not match its probe, so it was not {done}: {problem}. "
            "Export it again on this machine to find the cause."
        )
