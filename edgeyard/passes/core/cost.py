"""The cost model: a node's multiply-accumulates (MACs), and the memory that it reads and writes."""

import math

import onnx_ir as ir

from edgeyard.manifest import GraphSize, Layer
from edgeyard.passes.core import nodes
from edgeyard.passes.core.nodes import attribute, dims, is_float, op_type, operand, operands
from edgeyard.runtimes.operators import GATHERS, QDQ, VIEWS

# A CPU core does about this many MACs in the time that it moves a float.
MACS_PER_ELEMENT = 16
MACS_PER_NODE = 1000
# Arithmetic and memory traffic overlap, so only this share of the smaller adds to the larger.
NOT_OVERLAPPED = 0.25
# DepthToSpace moves this many times its data, since a runtime must convert the layout twice.
SHUFFLE = 5
# Kernels work on blocks of channels, so a partial block costs as much as a full one.
CHANNEL_BLOCK = 8
# Work that depends only on static inputs is shared by many frames.
STATIC_SHARE = 1e-3
# These read only the elements that they write.
_PICKS = GATHERS | {"Slice"}


def _sizes(value: ir.Value) -> list[int]:
    """The shape, with a dynamic batch taken as 1 and any other dynamic dimension as 32."""
    return [(32 if axis else 1) if size is None else size for axis, size in enumerate(dims(value))]


def elements(value: ir.Value) -> int:
    """The number of elements in a tensor."""
    return math.prod(_sizes(value))


def macs(node: ir.Node) -> int:
    """The MACs of a convolution or a matrix product, as papers count them. Others have none."""
    match op_type(node):
        case "Conv" | "DeformConv":
            return elements(node.outputs[0]) * math.prod(_sizes(operand(node, 1))[1:])
        case "ConvTranspose":
            return elements(operand(node, 0)) * math.prod(_sizes(operand(node, 1))[1:])
        case "MatMul" | "Gemm":
            left = _sizes(operand(node, 0)) or [1]
            return elements(node.outputs[0]) * left[0 if attribute(node, "transA") else -1]
    return 0


def _arithmetic(node: ir.Node) -> float:
    match op_type(node):
        case "Conv" if len(weight := _sizes(operand(node, 1))) > 2:
            outputs, inputs = weight[0] // attribute(node, "group", 1), weight[1]
            if inputs == 1 and attribute(node, "group", 1) > 1:
                return 2 * macs(node)  # depthwise kernels reuse nothing
            return macs(node) * _whole_blocks(outputs) * _whole_blocks(inputs) / (outputs * inputs)
        case "AveragePool" | "MaxPool":
            return 2 * elements(node.outputs[0]) * math.prod(attribute(node, "kernel_shape"))
        case "Resize" if attribute(node, "mode", "nearest") != "nearest":
            return MACS_PER_ELEMENT * elements(node.outputs[0])
    return macs(node)


def _whole_blocks(channels: int) -> int:
    return math.ceil(channels / CHANNEL_BLOCK) * CHANNEL_BLOCK


def cost(node: ir.Node) -> float:
    """Estimate a node's time in MACs. It only chooses between equivalent graphs."""
    if op_type(node) in VIEWS:
        return 1
    written = sum(elements(value) for value in node.outputs)
    read = written if op_type(node) in _PICKS else sum(elements(value) for value in operands(node))
    moves = SHUFFLE if op_type(node) == "DepthToSpace" else 1
    traffic = MACS_PER_ELEMENT * (read + written) * moves
    lesser, greater = sorted((_arithmetic(node), traffic))
    total = greater + NOT_OVERLAPPED * lesser + MACS_PER_NODE
    return total * STATIC_SHARE if nodes.is_static(node.outputs[0]) else total


def measure(graph: ir.Graph) -> GraphSize:
    """Count a graph's nodes, MACs and parameters."""
    return GraphSize(
        nodes=len(graph),
        macs=sum(macs(node) for node in graph),
        parameters=sum(elements(value) for value in graph.initializers.values() if is_float(value)),
    )


def layers(graph: ir.Graph) -> list[Layer]:
    """List each node's size. Shared weights count once, and INT8 weights count at their layer."""
    counted: set[ir.Value] = set()

    def parameters(node: ir.Node) -> int:
        if op_type(node) in QDQ:
            return 0
        weights = {value for value in operands(node) if _is_weight(value)} - counted
        counted.update(weights)
        return sum(map(elements, weights))

    return [
        Layer(
            name=node.name or "",
            op=op_type(node),
            macs=macs(node),
            parameters=parameters(node),
            outputs=tuple(value.name or "" for value in node.outputs),
        )
        for node in graph
    ]


def _is_weight(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and op_type(node) in QDQ:
        return nodes.is_constant(operand(node, 0)) or _is_weight(operand(node, 0))
    return nodes.is_constant(value) and is_float(value)
