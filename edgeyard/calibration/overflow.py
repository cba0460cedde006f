"""Finding where FP16 would overflow, from activations on real samples."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from edgeyard.calibration.float_sessions import Feeds, float_session
from edgeyard.calibration.fp16 import LARGEST_HALF
from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import constant, dims, op_type, operand, operands

# A margin for new samples, which may exceed the measured peaks.
SAFE = LARGEST_HALF / 4
SMALLEST_NORMAL = 2.0**-14
# This masks a softmax as well as -1e12 does, and leaves room to add a score.
_MASK = -(2.0**14) + 2**10
_BEFORE_SOFTMAX = frozenset({"Add", "Cast", "Expand", "Reshape", "Unsqueeze", "Where"})
_SUMS = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"})
_SQUARES = frozenset({"InstanceNormalization", "LayerNormalization", "ReduceL2"})


@dataclass
class Peaks:
    """The largest finite magnitude of each tensor, and of the sum inside each mean or norm."""

    values: dict[str, float] = field(default_factory=dict)
    inner: dict[str, float] = field(default_factory=dict)

    def of(self, value: ir.Value) -> float:
        """The peak of an activation or a constant."""
        array = constant(value)
        if array is None or not nodes.is_float(value):
            return self.values.get(value.name or "", 0)
        peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        return peak if np.isfinite(peak) else 0

    def within(self, node: ir.Node) -> float:
        """The peak of a node's outputs and of its internal sum."""
        return max(self.inner.get(node.name or "", 0), *map(self.of, node.outputs))

    def overflows(self, node: ir.Node) -> bool:
        """Whether the node comes near FP16's limit, or multiplies by a subnormal constant."""
        if op_type(node) in ("Mul", "Div"):  # a factor that FP16 holds with few digits, or none
            factors = (self.of(x) for x in operands(node) if nodes.is_constant(x))
            if any(0 < factor < SMALLEST_NORMAL for factor in factors):
                return True
        bounds = op_type(node) in ("Clip", "Max", "Min")  # conversion brings those into range
        read = (x for x in operands(node) if not (bounds and nodes.is_constant(x)))
        return max(self.within(node), *map(self.of, read), 0) > SAFE


def clamp_masks(graph: ir.Graph) -> None:
    """Clamp the large negative constants that mask a softmax to FP16's range."""
    queue = [operand(node, 0).producer() for node in graph if op_type(node) == "Softmax"]
    for node in queue:
        if node is None or op_type(node) not in _BEFORE_SOFTMAX | {"Mul"}:
            continue
        for value in operands(node):
            array = constant(value)
            if array is not None and nodes.is_float(value) and array.min(initial=0) < -SAFE:
                if all(reader in queue for reader in value.consumers()):
                    value.const_value = ir.tensor(np.asarray(array.clip(_MASK)), name=value.name)
            elif op_type(node) != "Mul" and value.producer() not in queue:
                queue.append(value.producer())


def measure_peaks(model: ir.Model, feeds: Feeds) -> Peaks:
    """Run the graph on every sample, and record its peaks."""
    model, peaks = model.clone(), Peaks()
    graph, edit = model.graph, Editor(model)
    watched: list[tuple[dict[str, float], str, ir.Value]] = []
    for node in list(graph):
        if op_type(node) in _SUMS | _SQUARES and operand(node, 0).dtype == ir.DataType.FLOAT:
            watched.append((peaks.inner, node.name or "", _inner_sum(edit, node)))
    for value in (*graph.inputs, *(y for node in graph for y in node.outputs)):
        if value.dtype == ir.DataType.FLOAT and 0 not in dims(value):
            watched.append((peaks.values, value.name or "", value))
    if not watched:
        return peaks
    sizes = [edit("ReduceMax", edit("Abs", value), keepdims=0) for *_, value in watched]
    graph.outputs[:] = edit.append(sizes)
    session = float_session(model)
    for sample in feeds():
        for (table, name, _), size in zip(watched, session.infer(sample).values(), strict=True):
            if np.isfinite(size):  # -inf is a mask, and FP16 holds it
                table[name] = max(table.get(name, 0), float(size))
    return peaks


def _inner_sum(edit: Editor, node: ir.Node) -> ir.Value:
    """Draft an upper bound on the sum that the operator computes before it divides."""
    x = operand(node, 0)
    terms = edit("Mul", x, x) if op_type(node) in _SQUARES else edit("Abs", x)
    if op_type(node) == "AveragePool":
        taps = np.prod(nodes.attribute(node, "kernel_shape"), dtype=float)
        return edit("Mul", edit.copy(node, terms), taps)
    rank = len(dims(x))
    first = nodes.attribute(node, "axis", -1) % max(1, rank) if "Layer" in op_type(node) else 2
    axes = nodes.reduced_axes(node) if "Reduce" in op_type(node) else list(range(first, rank))
    return edit.reduce("ReduceSum", terms, axes) if axes else terms
