"""What a graph's tensors hold on real samples. Nothing kept here grows with their number."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import Tensors
from edgeyard.calibration.float_sessions import Feeds, session_with_outputs
from edgeyard.calibration.layers import WeightedLayer
from edgeyard.errors import InputError

# A layer's inputs are correlated in blocks of at most this many, and all blocks share this memory.
LARGEST_BLOCK, MOMENT_BYTES = 1152, 256 * 2**20
# How many places of each layer's input are looked at, over all samples.
PLACES = 16384
# The peaks that show a tail, and the values that pass a range together when one does.
_TAIL, _CLIPPED_TOGETHER = 8, 8
_BORROWED, _MOST_ROOM = 3, 2


class RangeObserver:
    """Each channel's largest peaks, one a sample, and how often it is silent."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self.samples, self.negative, self._active = 0, False, 0.0
        self._peaks: Any = None
        self._silent: Any = 0

    def add(self, x: np.ndarray) -> None:
        others = tuple(axis for axis in range(x.ndim) if axis != self._axis)
        low, high = x.min(others), x.max(others)
        peaks = np.maximum(high, -low)[None].astype(np.float64)
        if self._peaks is not None:
            peaks = np.sort(np.vstack([self._peaks, peaks]), 0)[-_TAIL - 1 :]
        self._peaks, self._silent = peaks, self._silent + (high <= 0)
        self._active += np.count_nonzero(x != 0) / x.shape[self._axis]
        self.samples, self.negative = self.samples + 1, self.negative or bool(low.min() < 0)

    @property
    def peak(self) -> np.ndarray:
        return self._peaks[-1]

    def ranges(self, levels: int, gains: np.ndarray | float = 1) -> np.ndarray:
        """For each channel, the range with the least error expected on a new sample.

        Peaks are taken to have an exponential tail. Each further length of it divides the error of
        clipping by e, and adds to that of rounding every value. No value that was seen is clipped:
        the largest may be the only buoy.
        """
        tail = (self._peaks - self._peaks[0]).sum(0) / max(1, len(self._peaks) - 1)
        # A channel that seldom fires has not shown its tail, so it borrows the others'. The
        # `gains` of the weights that read them make channels of unlike scale comparable.
        usual = np.median(tail * gains) / (np.maximum(gains, np.median(gains) / 2) + 1e-30)
        borrowed = _BORROWED * usual * np.sqrt(self._silent / self.samples)
        # A few odd frames make a long tail, and room for their like costs every other frame dearly.
        own = self._headroom(tail, levels).clip(max=self.peak * _MOST_ROOM / np.sqrt(self.samples))
        return self.peak + np.maximum(own, self._headroom(borrowed, levels))

    def _headroom(self, tail: np.ndarray, levels: int) -> np.ndarray:
        tail = tail + 1e-30
        rounding = (self._active + 1) * (self.peak + 3 * tail) / (12 * levels**2)
        return tail * np.log(_CLIPPED_TOGETHER * tail / rounding).clip(0, _TAIL)


@dataclass
class Moments:
    """The mean of a layer's patches, and their products within each block."""

    block: int
    count: int = 0
    sums: Any = 0
    products: Any = None

    def add(self, patches: np.ndarray) -> None:
        blocks = in_blocks(patches, self.block)
        self.count, self.sums = (
            self.count + patches.shape[2],
            self.sums + patches.sum(2, np.float64),
        )
        if self.products is None:
            self.products = blocks @ blocks.swapaxes(1, 2)
        else:
            self.products += blocks @ blocks.swapaxes(1, 2)


def in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    """From (groups, inputs, n) to (groups × blocks, block, n), the last filled up with zeros."""
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % block), (0, 0)]).reshape(
        -1, block, rows.shape[2]
    )


def observe_ranges(
    model: ir.Model, axes: Mapping[str, int], feeds: Feeds
) -> dict[str, RangeObserver]:
    observers = {name: RangeObserver(axis) for name, axis in axes.items()}
    for tensors in _tensors(model, axes, feeds):
        for name, observer in observers.items():
            observer.add(tensors[name])
    for name, observer in observers.items():
        if not np.isfinite(observer.peak).all():
            raise InputError(f"'{name}' is not finite on your samples. Remove those that cause it.")
    return observers


def measure_moments(
    model: ir.Model, layers: Sequence[WeightedLayer], feeds: Feeds, samples: int
) -> dict[str, Moments]:
    shapes = {layer.name: layer.matrix().shape for layer in layers}
    inputs = sum(groups * size for groups, _, size in shapes.values())
    largest = max(1, min(LARGEST_BLOCK, MOMENT_BYTES // 4 // inputs))
    moments = {
        name: Moments(math.ceil(size / math.ceil(size / largest)))
        for name, (_, _, size) in shapes.items()
    }
    random = np.random.RandomState(0)
    for tensors in _tensors(model, {layer.input.name or "": 0 for layer in layers}, feeds):
        for layer in layers:
            x = tensors[layer.input.name or ""]
            moments[layer.name].add(layer.patches(x, PLACES // samples, random))
    return moments


def _tensors(model: ir.Model, names: Iterable[str], feeds: Feeds) -> Iterator[Tensors]:
    return map(session_with_outputs(model, names).infer, feeds())
