"""Choosing where Q/DQ nodes go, given the layers that run in INT8."""

from collections.abc import Collection

import onnx_ir as ir

from edgeyard.calibration.layers import LAYER_OPS, WeightedLayer
from edgeyard.passes.core.nodes import is_constant, op_type, operand, operands, private_producer
from edgeyard.runtimes.operators import DATA_MOVEMENT, DQ, Q
from edgeyard.runtimes.target import Int8Rules

# Runtimes fuse these into the preceding layer.
_FUSED = frozenset({"Clip", "Relu"})
# These only pick or move values, so they can work on bytes.
_MOVES = ("Concat", "Gather", "MaxPool", "Reshape", "Transpose")
# onnxruntime moves or removes Q/DQ nodes across these.
_PASSED = _FUSED | {"MaxPool"} | DATA_MOVEMENT - {"Flatten", "Identity", "Split"}
Reads = dict[ir.Value, set[ir.Node]]


def quantised_reads(layers: Collection[WeightedLayer], rules: Int8Rules) -> Reads:
    """Map each tensor to quantise to the nodes that read its DQ. Others read the float."""
    int8 = {layer.node for layer in layers}
    reads: Reads = {}
    for layer in layers:
        # A skip connection in INT8 spares the layer before from writing the tensor twice.
        readers = set(layer.input.consumers())
        shared = all(node in int8 or op_type(node) not in LAYER_OPS for node in readers)
        reads[layer.input] = readers if shared else readers & int8
        reads |= {origin: set(origin.consumers()) for origin in origins_of(layer.input)}
    for layer in layers if rules.quantised_results else ():
        if not (result := _after_activation(layer.node)).is_graph_output():
            reads[result] = set(result.consumers())
    return reads


def origins_of(value: ir.Value, picked: bool = False) -> list[ir.Value]:
    """The tensors that `value` is gathered or max-pooled from, which share its scale.

    With Q/DQ there too, the preceding layers write INT8, and a quarter as many bytes are moved.
    """
    node = private_producer(value, *_MOVES) if picked else value.producer()
    if node is None or op_type(node) not in _MOVES or is_constant(operand(node, 0)):
        return [value] * picked
    sources = operands(node) if op_type(node) == "Concat" else operands(node)[:1]
    if any(len(x.consumers()) > 1 or is_constant(x) for x in sources):
        return [value] * picked
    picked |= op_type(node) in ("Gather", "MaxPool")
    return [origin for x in sources for origin in origins_of(x, picked)]


def between_quantisers(layer: ir.Node) -> bool:
    """Whether a layer reads a DQ and feeds a Q, apart from data movement and activations."""
    before, after = operand(layer, 0).producer(), [*layer.outputs[0].consumers()]
    while before is not None and op_type(before) in _PASSED:
        before = operand(before, 0).producer()
    for node in after:
        after += node.outputs[0].consumers() if op_type(node) in _PASSED else ()
    return op_type(before) == DQ and Q in map(op_type, after)


def _after_activation(node: ir.Node) -> ir.Value:
    value = node.outputs[0]
    readers = value.consumers()
    return readers[0].outputs[0] if len(readers) == 1 and op_type(readers[0]) in _FUSED else value
