"""Reading from a graph how each of its outputs is to be compared.

A part is a set of channels that the same operators compute, and that have a like scale.
"""

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from edgeyard.bundle import Tensors
from edgeyard.manifest import OutputPart, OutputRule
from edgeyard.passes.core.nodes import (
    attribute,
    constant,
    dims,
    is_float,
    op_type,
    operand,
    operands,
)
from edgeyard.runtimes.operators import POOLS, QDQ, RESHAPES, SELECTIONS
from edgeyard.tasks.metrics.agreement import centred, select

_UNIT_RANGE = frozenset({"HardSigmoid", "Sigmoid", "Softmax"})
_UNCHANGED = QDQ | {"Cast", "Identity"}
_WITHIN_RANGE = POOLS | {
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "Expand",
    "Pad",
    "Resize",
    "Tile",
    "TopK",
}
_ELEMENTWISE = frozenset({"Add", "Clip", "Div", "Exp", "Mul", "Pow", "Relu", "Sqrt", "Sub", "Tanh"})
# The bound that stands for whole numbers, and the one for a value that has none.
_WHOLE, _UNBOUNDED = -1.0, math.inf
_DEEPEST = 24
# Channels within this factor of each other have one scale, and there are at most so many scales.
_SCALE_STEP, _SCALES = 16, 3
# Fewer values than this do not show a channel's scale.
_FEWEST_VALUES = 16
# Rounding grows with an offset, so the spread about it gets this many times the limit, and is
# judged no more strictly than so many times the whole.
_SPREAD_ALLOWANCE, _LARGEST_OFFSET_GAIN = 4, 10
_MOST_PARTS, _MOST_RANGES = 12, 256


def output_rules(
    graph: ir.Graph, samples: Sequence[Tensors], logits: bool = False
) -> dict[str, OutputRule]:
    """`samples` are the source's outputs. `logits` compete in an argmax, so they share a scale."""
    trace, orders, rules = functools.cache(_trace), _row_orders(graph), {}
    for value in graph.outputs:
        arrays = [sample[value.name or ""] for sample in samples]
        ordered_by, row_axis = orders.get(value, (None, 0))
        axis, parts = 0, OutputRule().parts
        if arrays[0].dtype.kind == "f":
            axes = [n for n, size in enumerate(dims(value)) if size and size > 1 and not logits]
            axes = [n for n in axes if not ordered_by or n > row_axis]
            axis, parts = _best_division(arrays, trace(value, 0, trace), axes)
        rule = OutputRule(axis=axis, parts=parts, ordered_by=ordered_by, row_axis=row_axis)
        if arrays[0].dtype.kind == "f" and not ordered_by:
            more = (_without_offset(arrays, rule, part, logits) for part in parts)
            rule = rule.model_copy(update={"parts": (*parts, *filter(None, more))})
        rules[value.name or ""] = rule
    return rules


def _without_offset(
    arrays: Sequence[np.ndarray], rule: OutputRule, part: OutputPart, logits: bool
) -> OutputPart | None:
    """The part again, less its mean, where that is larger than what varies about it.

    MobileNetV4's logits lie within 1 of -17, and only their differences decide the class.
    """
    values = [select(array, rule, part) for array in arrays]
    by_class = logits and values[0].ndim > 1 and values[0].shape[1] > 1
    if part.bound or part.whole or not (by_class or min(x.size for x in values) >= _FEWEST_VALUES):
        return None
    part = part.model_copy(update={"centred": (1,) if by_class else tuple(range(values[0].ndim))})
    spread = math.sqrt(np.mean([np.square(centred(x, part)).mean() for x in values]))
    scale = max(_SPREAD_ALLOWANCE * spread, part.scale / _LARGEST_OFFSET_GAIN)
    return (
        part.model_copy(update={"scale": float(f"{scale:.3g}")})
        if spread < part.scale / 2
        else None
    )


def _row_orders(graph: ir.Graph) -> dict[ir.Value, tuple[str, int]]:
    """The tensors whose rows a TopK or an NMS orders: which of the two, and along which axis."""
    orders: dict[ir.Value, tuple[str, int]] = {}
    for node in graph:
        if op_type(node) == "TopK" and (rank := len(dims(node.outputs[0]))):
            orders |= dict.fromkeys(node.outputs, ("TopK", attribute(node, "axis", -1) % rank))
        elif op_type(node) == "NonMaxSuppression":
            orders[node.outputs[0]] = ("NMS", 0)
        elif source := next((x for x in operands(node) if x in orders), None):
            ordered_by, axis = orders[source]
            rows = dims(source)[axis] if dims(source) else None
            for value in node.outputs:
                shape = dims(value)
                axes = [n for n, size in enumerate(shape) if size == rows]
                if ordered_by == "NMS":  # its list may be padded to a fixed length
                    axes = axes or [n for n, size in enumerate(shape) if size != 1] or [0]
                if axes and rows != 1 and (shape or value.shape is None):
                    orders[value] = (ordered_by, axis if axis in axes else axes[0])
    return orders


def _trace(value: ir.Value, depth: int, trace: Callable[..., np.ndarray]) -> np.ndarray:
    """For each element, a number for what computes it and its bound, stacked on a last axis.

    Where all elements are alike, that is the only axis.
    """
    node, shape = value.producer(), [size or 1 for size in dims(value)]
    if (array := constant(value)) is not None:
        return np.stack([np.zeros(array.shape), np.abs(array)], -1)
    own = zlib.crc32((value.name or "").encode())
    if not is_float(value) and op_type(node) != "QuantizeLinear" and value.dtype is not None:
        return np.array([own, _WHOLE])
    op = op_type(node)
    if node is None or depth > _DEEPEST or op in _UNIT_RANGE:
        return np.array([own, 1 if op in _UNIT_RANGE else _UNBOUNDED])

    def of(x: ir.Value, whole_shape: bool = False) -> np.ndarray:
        found = trace(x, depth + 1, trace)
        return np.broadcast_to(found, [*(n or 1 for n in dims(x)), 2]) if whole_shape else found

    with suppress(ValueError, IndexError, TypeError, RuntimeError):  # a shape is not known
        if op in _UNCHANGED or (op in RESHAPES | SELECTIONS and of(operand(node, 0)).ndim == 1):
            return of(operand(node, 0))
        if op in RESHAPES:
            return of(operand(node, 0), True).reshape(*shape, 2)
        if op in SELECTIONS:
            planes = np.moveaxis(of(operand(node, 0), True), -1, 0)
            return np.stack([_picked(node, plane)[value.index() or 0] for plane in planes], -1)
        if op == "Concat":
            axis = attribute(node, "axis") % len(shape)
            return np.concatenate([of(x, True) for x in operands(node)], axis)
        if op in _WITHIN_RANGE:
            return np.array([own, of(operand(node, 0))[..., 1].max()])
        if op in _ELEMENTWISE:
            given = [of(x) for x in operands(node)]
            origins = (own + sum(x[..., 0] for x in given)) % 2**32
            return np.stack(np.broadcast_arrays(origins, _bound(node, given)), -1)
    return np.array([own, _UNBOUNDED])


def _picked(node: ir.Node, plane: np.ndarray) -> list[np.ndarray]:
    """The node's results for this input. Indices that depend on the data are taken as zero."""
    feeds: dict[Any, Any] = {}
    for x in operands(node)[1:]:
        given = constant(x)
        feeds[x.name] = np.zeros([n or 1 for n in dims(x)], np.int64) if given is None else given
    if op_type(node) == "GatherElements":  # the reference takes at most 32 along its axis
        return [np.take_along_axis(plane, feeds.popitem()[1], attribute(node, "axis", 0))]
    assert node.graph is not None
    evaluator: Any = ReferenceEvaluator(ir.to_proto(node), opsets=dict(node.graph.opset_imports))
    return evaluator.run(None, feeds | {operand(node, 0).name: plane})


def _bound(node: ir.Node, given: Sequence[np.ndarray]) -> np.ndarray | float:
    """Only products and powers of scores are followed: a sum is no longer near zero by its sign."""
    first, *others = (np.where(x[..., 1] == _WHOLE, _UNBOUNDED, x[..., 1]) for x in given)
    fixed = constant(node.inputs[1]) if others else None
    with np.errstate(all="ignore"):
        match op_type(node):
            case "Mul":
                return np.nan_to_num(first * others[0], nan=_UNBOUNDED, posinf=_UNBOUNDED)
            case "Div" if fixed is not None:
                return first / others[0]
            case "Pow" if fixed is not None and (fixed > 0).all():
                return first**fixed
            case "Sqrt":
                return np.sqrt(first)
    return first if op_type(node) in ("Clip", "Relu") else _UNBOUNDED


def _best_division(
    arrays: Sequence[np.ndarray], traced: np.ndarray, axes: Sequence[int]
) -> tuple[int, tuple[OutputPart, ...]]:
    """Along the axis where the parts differ most."""
    values = np.concatenate([array.ravel() for array in arrays]).astype(np.float64)
    scale = math.sqrt(np.square(values).mean()) if values.size else 0
    divisions: list[tuple[int, tuple[OutputPart, ...]]] = [(0, (_part((), scale, traced[..., 1]),))]
    for axis in axes:
        parts = _parts_along(arrays, traced, axis)
        few = len(parts) <= _MOST_PARTS and sum(len(x.channels) for x in parts) <= _MOST_RANGES
        divisions += [(axis, parts)] * (few and len(parts) > 1)

    def contrast(division: tuple[int, tuple[OutputPart, ...]]) -> tuple[int, float]:
        scales = [part.scale for part in division[1] if part.scale] or [1]
        kinds = {(part.bound is None, part.whole) for part in division[1]}
        return len(kinds), max(scales) / min(scales)

    return max(divisions, key=contrast)


def _parts_along(
    arrays: Sequence[np.ndarray], traced: np.ndarray, axis: int
) -> tuple[OutputPart, ...]:
    count = arrays[0].shape[axis]
    values = np.hstack([np.moveaxis(x, axis, 0).reshape(count, x.size // count) for x in arrays])
    squares, active = np.square(values, dtype=np.float64).sum(1), np.count_nonzero(values, axis=1)
    # Over the values that are not zero, or a ReLU that seldom fires would look small.
    sizes = np.sqrt(squares / np.maximum(active, 1))
    traced = traced.reshape((1,) * (arrays[0].ndim + 1 - traced.ndim) + traced.shape)
    by_channel = np.moveaxis(traced, axis, 0).reshape(traced.shape[axis], -1, 2)
    bounds = np.broadcast_to(by_channel[..., 1], (count, by_channel.shape[1]))
    origins = np.broadcast_to(by_channel[..., 0].sum(1), count)
    if len(np.unique(origins)) > _MOST_PARTS // _SCALES:
        origins = np.zeros(count)
    kinds = np.where(np.isfinite(bounds).all(1), np.sign(bounds.max(1)), 0)
    groups = defaultdict(list)
    for channel, key in enumerate(zip(origins.tolist(), kinds.tolist(), strict=True)):
        groups[key].append(channel)
    parts = []
    for (_, group_kind), members in groups.items():
        channels = np.array(members)
        # Bounded channels are told apart by their bounds, and the others by their sizes.
        size = bounds[channels].max(1) if group_kind > 0 else sizes[channels]
        known = (group_kind > 0) | ((group_kind == 0) & (active[channels] >= _FEWEST_VALUES))
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.log(size.max() / size) / math.log(_SCALE_STEP))
        levels = np.where(known, steps.clip(0, _SCALES - 1), 0).astype(int)
        smallest = 0 if group_kind else size.max() / _SCALE_STEP**_SCALES
        for level in np.unique(levels):
            chosen = channels[levels == level]
            scale = math.sqrt(squares[chosen].mean() / max(1, values.shape[1]))
            parts.append(_part(_ranges(chosen), max(scale, smallest), bounds[chosen]))
    return tuple(parts)


def _part(channels: tuple[tuple[int, int], ...], scale: float, bounds: np.ndarray) -> OutputPart:
    bound = float(bounds.max(initial=_WHOLE))
    return OutputPart(
        channels=channels,
        scale=float(f"{scale:.3g}"),
        bound=bound if 0 < bound < _UNBOUNDED else None,
        whole=bound == _WHOLE,
    )


def _ranges(channels: np.ndarray) -> tuple[tuple[int, int], ...]:
    runs = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
