"""Reading one node as an affine map, and writing an affine map as nodes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Deferred, Editor
from edgeyard.passes.core.nodes import (
    attribute,
    constant,
    dims,
    is_constant,
    is_float,
    op_type,
    operand,
    operands,
    optional,
    split_constant,
    window,
)
from edgeyard.passes.fold.affine import Affine

# A mask such as -3e38 would overflow once scaled.
_LARGEST_FOLDABLE = 1e18


@dataclass(frozen=True)
class Layout:
    """A tensor's rank and channel axis: 1 for a convolution, or the last for a Linear layer."""

    rank: int
    channel_axis: int

    @property
    def axes(self) -> int:
        """The number of spatial axes, which follow the channels."""
        return self.rank - self.channel_axis - 1

    def channels(self, value: ir.Value) -> int | None:
        """The value's number of channels, or None if that is dynamic or its rank differs."""
        shape = dims(value)
        return shape[self.channel_axis] if len(shape) == self.rank else None


def layouts(value: ir.Value) -> list[Layout]:
    """The layouts that a tensor of this rank may have."""
    rank = len(dims(value))
    return [Layout(rank, axis) for axis in sorted({1, rank - 1})] if rank > 1 else []


def varying_inputs(node: ir.Node) -> list[ir.Value]:
    """The node's inputs that are not constant."""
    return [value for value in operands(node) if not is_constant(value)]


def is_join(node: ir.Node, layout: Layout) -> bool:
    """Whether the node adds or subtracts tensors of one shape, or concatenates their channels."""
    if op_type(node) not in ("Add", "Sub", "Sum", "Concat") or any(map(is_constant, node.inputs)):
        return False
    shapes = [list(dims(value)) for value in operands(node)]
    if not is_float(node.outputs[0]) or any(len(shape) != layout.rank for shape in shapes):
        return False
    if op_type(node) == "Concat":
        return attribute(node, "axis") % layout.rank == layout.channel_axis
    return all(shape == shapes[0] for shape in shapes)


def read(node: ir.Node, layout: Layout) -> Affine | None:
    """The affine map that a node applies to its only variable input, or None."""
    varying = varying_inputs(node)
    if op_type(node) not in READERS or len(varying) != 1 or not is_float(node.outputs[0]):
        return None
    channels = layout.channels(varying[0])
    if not channels or not layout.channels(node.outputs[0]):
        return None
    if varying[0] is not node.inputs[0] and op_type(node) not in ("Add", "Sub", "Mul"):
        return None
    return READERS[op_type(node)](node, layout, channels)


def _floats(value: ir.Value | None) -> np.ndarray:
    return np.asarray(constant(value), np.float64)


def _per_channel(array: np.ndarray, layout: Layout) -> np.ndarray:
    return array.reshape(-1, *[1] * layout.axes)


def _windowed(node: ir.Node, pointwise: Affine, kernel: tuple[int, ...]) -> Affine | None:
    if not (geometry := window(node, kernel)):
        return None
    strides, dilations, pads = (np.array(part) for part in geometry)
    taps = np.array(list(itertools.product(*map(range, kernel))))
    offsets = taps * dilations - pads[: len(kernel)]
    return replace(
        pointwise, offsets=offsets, stride=strides, reach=pads[len(kernel) :] - offsets[-1]
    )


def _conv(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    if layout.channel_axis != 1:
        return None
    weight = operand(node, 1)
    outputs, inputs, *kernel = (size or 0 for size in dims(weight))
    shaped = Affine.pointwise(
        np.broadcast_to(0, (outputs, inputs)), channels // inputs, layout.axes
    )
    weights = cache(lambda: _floats(weight).reshape(outputs, inputs, -1))
    conv = _windowed(node, replace(shaped, weights=weights), tuple(kernel))
    bias = optional(node, 2)
    return conv.shifted(_per_channel(_floats(bias), layout)) if conv and bias else conv


def _average_pool(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    if layout.channel_axis != 1 or attribute(node, "ceil_mode"):
        return None
    kernel = tuple(attribute(node, "kernel_shape"))
    taps = int(np.prod(kernel))
    flat = Affine.scaling(np.ones(channels), layout.axes)
    pool = _windowed(
        node, replace(flat, weights=lambda: np.full((channels, 1, taps), 1 / taps)), kernel
    )
    if pool and pool.padded_axes.any() and not attribute(node, "count_include_pad"):
        return None
    return pool


def _matrix_product(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    matrix = constant(operand(node, 1))
    if layout.axes or matrix is None or matrix.ndim != 2 or attribute(node, "transA"):
        return None
    linear = Affine.pointwise(matrix if attribute(node, "transB") else matrix.T, 1, 0)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        linear = linear.then(Affine.scaling(np.full(linear.outputs, alpha), 0), ())
    if optional(node, 2) is None:
        return linear
    bias = _aligned(_floats(operand(node, 2)), layout)
    return None if bias is None else linear.shifted(bias * attribute(node, "beta", 1.0))


def _batch_norm(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    if layout.channel_axis != 1 or attribute(node, "training_mode") or len(node.outputs) > 1:
        return None
    gamma, beta, mean, variance = (_floats(value) for value in node.inputs[1:])
    scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return Affine.scaling(scale, layout.axes).shifted(_per_channel(beta - mean * scale, layout))


def _aligned(array: np.ndarray, layout: Layout) -> np.ndarray | None:
    """A broadcast constant as (channels, ...), if it is the same for the whole batch."""
    shape = (1,) * (layout.rank - array.ndim) + array.shape
    if any(size != 1 for size in shape[: layout.channel_axis]) or not array.size:
        return None
    if not np.abs(array).max() < _LARGEST_FOLDABLE:
        return None
    return array.reshape(shape[layout.channel_axis :])


def _arithmetic(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    if op_type(node) == "Neg":
        return Affine.scaling(-np.ones(channels), layout.axes)
    x, given = split_constant(node) or (None, None)
    if x is None or given is None or dims(x) != dims(node.outputs[0]):
        return None
    array = _aligned(given.astype(np.float64), layout)
    if array is None:
        return None
    if op_type(node) in ("Mul", "Div"):
        if array.size != len(array) or (op_type(node) == "Div" and not array.all()):
            return None
        factors = np.broadcast_to(array.ravel(), channels)
        return Affine.scaling(1 / factors if op_type(node) == "Div" else factors, layout.axes)
    identity = Affine.scaling(np.ones(channels), layout.axes)
    if op_type(node) == "Add":
        return identity.shifted(array)
    return identity.shifted(-array) if x is node.inputs[0] else identity.negated().shifted(array)


def _pad(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    pads, filling = constant(operand(node, 1)), constant(optional(node, 2))
    if attribute(node, "mode", "constant") != "constant" or optional(node, 3) or pads is None:
        return None
    start, end = pads.reshape(2, -1)
    spatial = slice(layout.channel_axis + 1, None)
    if (
        (filling is not None and filling.any())
        or pads.min() < 0
        or (start + end)[: layout.channel_axis + 1].any()
    ):
        return None
    identity = Affine.scaling(np.ones(channels), layout.axes)
    return replace(identity, offsets=-start[None, spatial], reach=(start + end)[spatial])


def _pick_channels(node: ir.Node, layout: Layout, channels: int) -> Affine | None:
    first, *rest = (constant(value) for value in node.inputs[1:])
    assert first is not None
    if op_type(node) == "Gather":
        axis, picked = attribute(node, "axis", 0), first
    else:
        ends, axes, steps = [*rest, None, None][:3]
        if first.size != 1 or ends is None or axes is None:
            return None
        step = 1 if steps is None else steps.item()
        axis, picked = axes.item(), np.arange(channels)[first.item() : ends.item() : step]
    if axis % layout.rank != layout.channel_axis:
        return None
    if picked.shape != (layout.channels(node.outputs[0]),):
        return None
    matrix = np.zeros((len(picked), channels), np.int8)
    matrix[np.arange(len(picked)), picked] = 1
    return Affine.pointwise(matrix, 1, layout.axes)


READERS: dict[str, Callable[[ir.Node, Layout, int], Affine | None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Neg"), _arithmetic),
    **dict.fromkeys(("Gemm", "MatMul"), _matrix_product),
    **dict.fromkeys(("Gather", "Slice"), _pick_channels),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Pad": _pad,
}


def write(edit: Editor, x: ir.Value, affine: Affine) -> ir.Value:
    """Draft the fewest nodes that apply `affine` to `x`."""
    has_bias, per_channel = bool(affine.bias.any()), affine.bias.size == affine.outputs
    channel_bias = affine.bias.ravel() if has_bias and per_channel else None
    if affine.is_pointwise and affine.is_channelwise:
        scale = affine.weights().ravel()
        scales = (scale != 1).any()
        # Scalars stay a Mul and an Add, which compilers fuse with their neighbours.
        varies = (scale != scale[0]).any() and len(dims(x)) == affine.axes + 2
        if varies and channel_bias is not None:
            epsilon = 2.0**-10  # exact in FP16 too, as is the variance that completes it to 1
            statistics = (np.zeros_like(scale), np.full_like(scale, 1 - epsilon))
            return edit("BatchNormalization", x, scale, channel_bias, *statistics, epsilon=epsilon)
        y = edit("Mul", x, _compact(scale.reshape(-1, *[1] * affine.axes))) if scales else x
    elif affine.axes:
        shape, weights, settings = affine.kernel()
        y = edit("Conv", x, Deferred(shape, weights), channel_bias, **settings)
        has_bias = has_bias and not per_channel
    elif len(dims(x)) == 2:
        matrix = Deferred((affine.outputs, affine.inputs), lambda: affine.grouped(1)[:, :, 0])
        return edit("Gemm", x, matrix, channel_bias, transB=1)
    else:
        matrix = Deferred((affine.inputs, affine.outputs), lambda: affine.grouped(1)[:, :, 0].T)
        y = edit("MatMul", x, matrix)
    return edit("Add", y, _compact(affine.bias)) if has_bias else y


def _compact(array: np.ndarray) -> np.ndarray:
    if (array == array.flat[0]).all():
        return np.asarray(array.flat[0])
    return array[:1] if (array == array[:1]).all() else array
