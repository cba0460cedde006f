"""The algebra of convolutions: sums and chains of them, computed exactly, in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from edgeyard.passes.core.manager import Refusal
from edgeyard.passes.core.nodes import Dims

BORDER_SHIFT = "a shift before zero padding would change the border"
Weights = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Affine:
    """y[p] = Σ weights[:, :, t] · x[p·stride + offsets[t]] + bias, with x zero outside its bounds.

    Along an axis of size n, y has (n + reach - 1) // stride + 1 positions. A Linear layer is the
    case with no spatial axes. Weights are lazy, since most candidates are rejected on shape alone.
    """

    inputs: int
    outputs: int
    groups: int
    offsets: np.ndarray  # (taps, axes)
    weights: Weights  # (outputs, inputs / groups, taps)
    stride: np.ndarray
    reach: np.ndarray
    bias: np.ndarray  # (outputs, ...): of size 1 along each axis where it does not vary

    @classmethod
    def pointwise(cls, weights: np.ndarray, groups: int, axes: int) -> "Affine":
        """A 1×1 convolution with these (outputs, inputs / groups) weights."""
        outputs, inputs = weights.shape[0], weights.shape[1] * groups
        zeros, bias = np.zeros(axes, int), np.zeros((outputs, *[1] * axes))
        taps = cache(lambda: np.asarray(weights, np.float64)[:, :, None])
        return cls(inputs, outputs, groups, zeros[None], taps, zeros + 1, zeros, bias)

    @classmethod
    def scaling(cls, factors: np.ndarray, axes: int) -> "Affine":
        """y = factors · x, with one factor for each channel."""
        return cls.pointwise(factors[:, None], len(factors), axes)

    @property
    def axes(self) -> int:
        """The number of spatial axes."""
        return len(self.stride)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output position reads only the same input position."""
        return not (self.offsets.any() or self.reach.any()) and bool((self.stride == 1).all())

    @property
    def is_channelwise(self) -> bool:
        """Whether each output channel reads only the same input channel."""
        return self.groups == self.inputs == self.outputs

    @property
    def padded_axes(self) -> np.ndarray:
        """For each spatial axis, whether any tap reads padding."""
        return (self.offsets.min(0) < 0) | (self.reach + self.offsets.max(0) > 0)

    def shifted(self, bias: np.ndarray) -> "Affine":
        """This map plus a constant."""
        return replace(self, bias=_flattened(self.bias + bias))

    def without_bias(self) -> "Affine":
        """The linear part of this map."""
        return replace(self, bias=np.zeros((self.outputs, *[1] * self.axes)))

    def negated(self) -> "Affine":
        """This map times -1."""
        return replace(self, weights=cache(lambda: -self.weights()), bias=-self.bias)

    def grouped(self, groups: int) -> np.ndarray:
        """The same weights for fewer groups, as a block-diagonal matrix."""
        if groups == self.groups:
            return self.weights()
        parts = self.groups // groups
        blocks = self.weights().reshape(groups, parts, self.outputs // self.groups, -1)
        wide = np.zeros((groups, parts, blocks.shape[2], parts, blocks.shape[3]))
        for part in range(parts):
            wide[:, part, :, part] = blocks[:, part]
        return wide.reshape(self.outputs, self.inputs // groups, len(self.offsets))

    def then(self, second: "Affine", between: Dims) -> "Affine":
        """The map x → second(self(x)). `between` is the spatial size of self(x)."""
        # Where `second` reads padding, a single convolution would read what this map gives just
        # outside its result. That is zero only if all of its taps then fall outside x.
        pads_start = second.offsets.min(0) < 0
        pads_end = second.reach + second.offsets.max(0) > 0
        spills_start = self.offsets.max(0) >= self.stride
        spills_end = self.reach + self.offsets.min(0) < 0
        if (pads_start & spills_start | pads_end & spills_end).any():
            raise Refusal("zero padding between two spatial convolutions")
        pairs = (second.offsets * self.stride)[:, None] + self.offsets[None]
        offsets, slots = _distinct(pairs.reshape(len(second.offsets) * len(self.offsets), -1))
        groups = math.gcd(self.groups, second.groups)
        if self.is_channelwise or second.is_channelwise:
            groups = second.groups if self.is_channelwise else self.groups

        def weights() -> np.ndarray:
            if len(second.offsets) == 1 or len(self.offsets) == 1:
                product = _product(self, second, second.weights(), groups)
                return product.reshape(second.outputs, -1, len(offsets))
            total = np.zeros((second.outputs, self.inputs // groups, len(offsets)))
            for tap, places in enumerate(slots.reshape(len(second.offsets), -1)):
                one = second.weights()[:, :, tap : tap + 1]
                total[:, :, places] += _product(self, second, one, groups)[:, :, 0]
            return total

        return Affine(
            inputs=self.inputs,
            outputs=second.outputs,
            groups=groups,
            offsets=offsets,
            weights=cache(weights),
            stride=self.stride * second.stride,
            reach=self.reach + second.reach * self.stride,
            bias=_flattened(second.bias + second._convolve(self.bias, between)),
        )

    def _convolve(self, bias: np.ndarray, size: Dims) -> np.ndarray | float:
        """This map's linear part, applied to a constant tensor of that spatial size."""
        if not bias.any():
            return 0.0
        varies = self.padded_axes | (np.array(bias.shape[1:], int) > 1)
        if any(length is None for length, needed in zip(size, varies, strict=True) if needed):
            raise Refusal(BORDER_SHIFT)
        blocks = self.weights().reshape(self.groups, -1, *self.weights().shape[1:])
        if not varies.any():
            summed = blocks.sum(3) @ bias.reshape(self.groups, -1, 1)
            return summed.reshape(self.outputs, *bias.shape[1:])
        total: np.ndarray | float = 0.0
        for tap, offset in enumerate(self.offsets):
            seen = bias
            for axis in np.flatnonzero(varies):
                length = size[axis]
                places = np.arange(0, length + self.reach[axis], self.stride[axis]) + offset[axis]
                inside = ((places >= 0) & (places < length)).reshape(
                    -1, *[1] * (self.axes - axis - 1)
                )
                seen = seen.take(places, axis + 1, mode="clip") * inside
            part = blocks[..., tap] @ seen.reshape(self.groups, blocks.shape[2], -1)
            total = total + part.reshape(self.outputs, *seen.shape[1:])
        return total

    def kernel(self) -> tuple[tuple[int, ...], Weights, dict[str, list[int] | int]]:
        """The weight shape, weights and attributes of the equivalent ONNX Conv."""
        # Pads cannot be negative, so the kernel grows zeros where it would need that.
        first = np.minimum(self.offsets.min(0), 0)
        last = np.maximum(self.offsets.max(0), -self.reach)
        dilation = np.maximum(np.gcd.reduce(np.vstack([self.offsets, last]) - first), 1)
        size = (last - first) // dilation + 1
        shape = (self.outputs, self.inputs // self.groups, *size.tolist())

        def weights() -> np.ndarray:
            places = np.ravel_multi_index(tuple(((self.offsets - first) // dilation).T), size)
            if np.array_equal(places, np.arange(size.prod())):
                return self.weights().reshape(shape)
            dense = np.zeros((*shape[:2], size.prod()))
            dense[:, :, places] = self.weights()
            return dense.reshape(shape)

        return (
            shape,
            weights,
            {
                "kernel_shape": size.tolist(),
                "strides": self.stride.tolist(),
                "dilations": dilation.tolist(),
                "pads": [*(-first).tolist(), *(self.reach + last).tolist()],
                "group": self.groups,
            },
        )


def summed(terms: Sequence[Affine]) -> Affine:
    """The sum of maps that have the same input and the same output shape."""
    groups = math.gcd(*(term.groups for term in terms))
    bias = _flattened(sum((term.bias for term in terms[1:]), terms[0].bias))
    return _joined(terms, [0] * len(terms), groups, bias)


def stacked(terms: Sequence[Affine]) -> Affine:
    """The concatenation, along the channels, of maps that have the same input."""
    size = np.broadcast_shapes(*(term.bias.shape[1:] for term in terms))
    bias = np.concatenate([np.broadcast_to(term.bias, (term.outputs, *size)) for term in terms])
    return _joined(terms, np.cumsum([0] + [term.outputs for term in terms[:-1]]).tolist(), 1, bias)


def _joined(terms: Sequence[Affine], rows: list[int], groups: int, bias: np.ndarray) -> Affine:
    first = terms[0]
    if any((term.stride != first.stride).any() for term in terms):
        raise Refusal("the branches have different strides")
    offsets, slots = _distinct(np.concatenate([term.offsets for term in terms]))
    slots_by_term = np.split(slots, np.cumsum([len(term.offsets) for term in terms[:-1]]))

    def weights() -> np.ndarray:
        total = np.zeros((len(bias), first.inputs // groups, len(offsets)))
        for term, row, places in zip(terms, rows, slots_by_term, strict=True):
            taps = slice(None) if np.array_equal(places, np.arange(len(offsets))) else places
            total[row : row + term.outputs, :, taps] += term.grouped(groups)
        return total

    reach = np.max([term.reach for term in terms], 0)
    return Affine(
        first.inputs, len(bias), groups, offsets, cache(weights), first.stride, reach, bias
    )


def _product(first: Affine, second: Affine, outer: np.ndarray, groups: int) -> np.ndarray:
    """Multiply `outer`, some taps of `second`, by each tap of `first`: (out, in, outer, inner)."""
    if second.is_channelwise:
        return outer[:, :, :, None] * first.weights()[:, :, None]
    if first.is_channelwise:
        inner = first.weights().reshape(groups, 1, -1, 1, len(first.offsets))
        product = outer.reshape(groups, -1, *outer.shape[1:], 1) * inner
        return product.reshape(second.outputs, *product.shape[2:])
    taps = outer.shape[2]
    left = replace(second, weights=lambda: outer, offsets=second.offsets[:taps]).grouped(groups)
    left = left.transpose(0, 2, 1).reshape(groups, -1, first.outputs // groups)
    product = left @ first.grouped(groups).reshape(groups, first.outputs // groups, -1)
    return product.reshape(second.outputs, taps, -1, len(first.offsets)).transpose(0, 2, 1, 3)


def _distinct(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order of first appearance, and each row's index among them."""
    places: dict[tuple[int, ...], int] = {}
    slots = [places.setdefault(tuple(row), len(places)) for row in offsets.tolist()]
    return np.array(list(places), int).reshape(len(places), offsets.shape[1]), np.array(slots)


def _flattened(bias: np.ndarray) -> np.ndarray:
    """Reduce a bias to one value for each channel, if it varies only by float32 rounding.

    A block that pads with its own bias stores that value twice, and the copies round differently.
    """
    if bias.size == len(bias):
        return bias
    flat = bias.reshape(len(bias), -1)
    largest = np.abs(flat).max(1)
    if (np.ptp(flat, axis=1) > 1e-6 * (largest + np.median(largest))).any():
        return bias
    return np.median(flat, axis=1).reshape(-1, *[1] * (bias.ndim - 1))
