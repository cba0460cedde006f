"""Adapting the Q/DQ nodes of an already quantised graph to a target, or removing them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Pass, PassManager, node_pass
from edgeyard.passes.core.nodes import attribute, constant, is_constant, op_type, operand, optional
from edgeyard.passes.fold.constants import fold_constants
from edgeyard.passes.lower.qdq_form import DYNAMIC_Q
from edgeyard.runtimes.operators import DQ, PRODUCTS, Q
from edgeyard.runtimes.target import Int8Rules


def lower_qdq(model: ir.Model, rules: Int8Rules | None) -> None:
    """Keep the Q/DQ nodes that `rules` can run in INT8. With None, remove them all."""
    manager = PassManager(model)
    manager.apply(fold_constants, _drop_dynamic, _quantise_constants)
    manager.apply(fold_constants, _gather_floats)
    rules = rules if has_int8_activations(model.graph) else None
    manager.apply(_activations(rules), _weights(rules), fold_constants, _shifts_into_biases)


def has_int8_activations(graph: ir.Graph) -> bool:
    """Whether some activation goes from a Q to a DQ with a fixed 8-bit scale."""
    pairs = (_pair(node) for node in graph if op_type(node) == DQ)
    return any(pair and pair[1].is_int8 for pair in pairs)


@dataclass(frozen=True)
class _QdqParams:
    """A Q or DQ node's scale and zero point, shaped to broadcast against its input."""

    scale: np.ndarray
    zero: np.ndarray
    dtype: ir.DataType

    @classmethod
    def of(cls, node: ir.Node) -> "_QdqParams | None":
        x = operand(node, 0)
        dtype = (x if op_type(node) == DQ else node.outputs[0]).dtype
        if not nodes.has_constant_weights(node) or dtype is None:
            return None
        scale, zero = np.asarray(constant(operand(node, 1))), constant(optional(node, 2))
        zero = np.zeros(scale.shape) if zero is None else zero.astype(np.float64)
        shape, axis = nodes.dims(x), attribute(node, "axis", 1)

        def aligned(array: np.ndarray) -> np.ndarray:
            if array.size == 1:
                return array.reshape(())
            if block := attribute(node, "block_size"):
                return array.take(np.arange(shape[axis] or 0) // block, axis)
            return array.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))

        return cls(aligned(scale.astype(np.float64)), aligned(zero), dtype)

    @property
    def is_int8(self) -> bool:
        return self.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and self.scale.size == 1

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.dtype.min), float(self.dtype.max)


def _pair(node: ir.Node) -> tuple[ir.Value, _QdqParams] | None:
    """The activation that this DQ restores and its parameters, if its Q has the same ones."""
    quantise = operand(node, 0).producer()
    if quantise is None or op_type(quantise) != Q or is_constant(operand(quantise, 0)):
        return None
    down, up = _QdqParams.of(quantise), _QdqParams.of(node)
    same = down and up and all(map(np.array_equal, (down.scale, down.zero), (up.scale, up.zero)))
    return (operand(quantise, 0), up) if same and up else None


@node_pass("drop dynamic quantisation", {DYNAMIC_Q})
def _drop_dynamic(edit: Editor, node: ir.Node) -> None:
    """Remove dynamic quantisation, which few kernels support. Its scale becomes 1."""
    x, (whole, scale, zero) = operand(node, 0), node.outputs
    readers = {*whole.consumers(), *zero.consumers()}
    if any(op_type(dq) != DQ for dq in readers) or any(y.is_graph_output() for y in node.outputs):
        return
    restored = {dq.outputs[0]: edit("Mul", x, operand(dq, 1)) for dq in readers}
    edit.replace(restored | {scale: edit("Identity", 1.0)})


@node_pass("quantise constants", {Q})
def _quantise_constants(edit: Editor, node: ir.Node) -> None:
    """Store as integers the float weights that quantisation-aware training leaves before a Q."""
    array, params = constant(operand(node, 0)), _QdqParams.of(node)
    if array is not None and params and params.dtype.is_integer():
        whole = np.rint(array / params.scale.astype(np.float32)) + params.zero
        stored = whole.clip(*params.bounds).astype(params.dtype.numpy())
        edit.replace({node.outputs[0]: edit("Identity", stored)})


@node_pass("dequantise tables", {DQ})
def _gather_floats(edit: Editor, node: ir.Node) -> None:
    """DQ(gather(table)) = gather(DQ(table)), for an embedding that is stored as bytes."""
    gather, params = operand(node, 0).producer(), _QdqParams.of(node)
    if gather is None or op_type(gather) != "Gather" or not params or params.scale.size > 1:
        return
    if (table := constant(operand(gather, 0))) is not None:
        floats = (table.astype(np.float64) - params.zero) * params.scale
        rows = edit("Gather", floats, operand(gather, 1), **gather.attributes)
        edit.replace({node.outputs[0]: rows})


def _activations(rules: Int8Rules | None) -> Pass:
    def rule(edit: Editor, node: ir.Node) -> None:
        x, params = operand(node, 0), _QdqParams.of(node)
        if is_constant(x) or node in done or not params:
            return
        if op_type(node) == Q:
            readers = node.outputs[0].consumers()
            paired = all(op_type(reader) == DQ and _pair(reader) for reader in readers)
            paired = paired and not node.outputs[0].is_graph_output()
            if paired or params.dtype.is_floating_point():
                return
            whole = edit("Add", edit("Round", edit("Div", x, params.scale)), params.zero)
            y = edit("Cast", edit("Clip", whole, *params.bounds), to=params.dtype)
        elif not (pair := _pair(node)):
            floats = edit("Cast", x, to=ir.DataType.FLOAT)
            y = edit("Mul", edit("Sub", floats, params.zero), params.scale)
        elif rules and params.is_int8:
            y = _retyped(edit, pair[0], params, rules)
        else:
            # The quantiser drops each ReLU and Clip that the range already implies.
            low, high = ((bound - params.zero) * params.scale for bound in params.bounds)
            if params.scale.size == 1:
                y = edit("Clip", pair[0], low, high)
            else:
                y = edit("Min", edit("Max", pair[0], low), high)
        siblings = (n for n in x.consumers() if op_type(n) == DQ and _pair(n))
        edit.replace({each.outputs[0]: y for each in (siblings if _pair(node) else [node])})
        done.update(edit.inserted)

    done: set[ir.Node] = set()
    return node_pass("lower quantised activations", {Q, DQ})(rule)


def _retyped(edit: Editor, x: ir.Value, params: _QdqParams, rules: Int8Rules) -> ir.Value:
    """Draft the same 256 levels in the target's type. If its zero point must be 0, shift `x`."""
    dtype = rules.signed[0]
    zero = params.zero - params.bounds[0] + np.iinfo(dtype).min
    shift = zero * params.scale if dtype == "int8" else 0
    qparams = (params.scale, np.array(0 if shift else zero, dtype))
    y = edit(DQ, edit(Q, edit("Add", x, shift) if shift else x, *qparams), *qparams)
    return edit("Sub", y, shift) if shift else y


def _stored(value: ir.Value) -> tuple[np.ndarray, _QdqParams] | None:
    """The integers of a dequantised constant, minus their zero point, with its parameters."""
    node = value.producer()
    if node is None or op_type(node) != DQ or (whole := constant(operand(node, 0))) is None:
        return None
    params = _QdqParams.of(node)
    return (whole.astype(np.float64) - params.zero, params) if params else None


def _weights(rules: Int8Rules | None) -> Pass:
    def rule(edit: Editor, node: ir.Node) -> None:
        y = node.outputs[0]
        if not (stored := _stored(y)):
            return
        whole, params = stored
        per_channel = not attribute(node, "block_size")
        is_weight = per_channel and all(op_type(n) in PRODUCTS and i == 1 for n, i in y.uses())
        in_bytes = params.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
        if rules and rules.signed[0] == "uint8" and in_bytes and per_channel:
            if not is_weight and params.is_int8 and params.dtype == ir.DataType.INT8:
                # A kernel for Add or Mul takes both operands in one type.
                shifted = (whole + params.zero + 128, params.zero + 128)
                unsigned = [np.asarray(x, np.uint8) for x in shifted]
                edit.replace({y: edit(DQ, unsigned[0], params.scale, unsigned[1])})
        elif rules and is_weight and in_bytes and np.array_equal(whole, whole.clip(-128, 127)):
            if params.zero.any() or params.dtype != ir.DataType.INT8:
                zero = np.zeros_like(constant(operand(node, 1)), np.int8)
                signed = (whole.astype(np.int8), operand(node, 1), zero)
                edit.replace({y: edit(DQ, *signed, **node.attributes)})
        else:
            edit.replace({y: edit("Identity", whole * params.scale)})

    return node_pass("lower quantised weights", {DQ})(rule)


def _scalar_shift(node: ir.Node | None, wanted: str) -> float:
    shift = constant(operand(node, 1)) if node is not None and op_type(node) == wanted else None
    return shift.item() if shift is not None and shift.ndim == 0 else 0


@node_pass("fold zero points into biases", {"Conv", "Gemm", "MatMul"})
def _shifts_into_biases(edit: Editor, node: ir.Node) -> None:
    """W·(x - c) = W·x - c·ΣW. The layer then touches its DQ and Q, as INT8 kernels require."""
    x, weight, y = operand(node, 0), operand(node, 1), node.outputs[0]
    stored, bias, settings = _stored(weight), optional(node, 2), dict(node.attributes)
    if not stored or (bias and not is_constant(bias)):
        return
    floats, source, reader = stored[0] * stored[1].scale, x.producer(), y.consumers()[:1]
    before = _scalar_shift(source, "Sub")
    private = len(y.uses()) == 1 and not y.is_graph_output() and op_type(node) != "MatMul"
    after = _scalar_shift(reader[0], "Add") if private else 0
    if not (before or after) or (op_type(node) != "Conv" and floats.ndim != 2):
        return
    if source and before:
        x = operand(source, 0)
    if before and op_type(node) == "Conv":
        geometry, restore = nodes.window(node, nodes.kernel_size(node)), x.producer()
        if not geometry or restore is None or op_type(restore) != DQ:
            return
        if any(pads := geometry[2]):  # zero padding becomes padding with the shift
            half, qparams = len(pads) // 2, restore.inputs[1:]
            padded = edit("Pad", x, [0, 0, *pads[:half], 0, 0, *pads[half:]], before)
            x = edit(DQ, edit(Q, padded, *qparams), *qparams)
            settings = {name: a for name, a in settings.items() if name not in ("pads", "auto_pad")}
    outputs_first = op_type(node) == "Conv" or attribute(node, "transB")
    sums = floats.reshape(len(floats), -1).sum(1) if outputs_first else floats.sum(0)
    shift = after - before * attribute(node, "alpha", 1.0) * sums
    if bias:
        shift = shift + attribute(node, "beta", 1.0) * constant(bias)
    settings.pop("beta", None)
    if op_type(node) == "MatMul":
        result = edit("Add", edit("MatMul", x, weight), shift)
    else:
        result = edit(node.op_type, x, weight, shift, **settings)
    edit.replace({reader[0].outputs[0] if after else y: result}, nodes.module_of(node))
