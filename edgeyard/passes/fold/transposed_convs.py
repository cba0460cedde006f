"""Folding a BatchNorm, a scale or a shift into the ConvTranspose before it."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.core.nodes import attribute, constant, dims, operand, private_producer
from edgeyard.passes.fold import affine_nodes


@node_pass(
    "fold BatchNorm into ConvTranspose", {"Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub"}
)
def transposed_convs(edit: Editor, node: ir.Node) -> None:
    """s·(convT(x, W) + b) + t = convT(x, s·W) + (s·b + t), for each output channel."""
    varying = affine_nodes.varying_inputs(node)
    conv = private_producer(varying[0], "ConvTranspose") if len(varying) == 1 else None
    if conv is None or affine_nodes.varying_inputs(conv) != [conv.inputs[0]]:
        return
    step = affine_nodes.read(node, affine_nodes.Layout(len(dims(varying[0])), 1))
    if step is None or step.bias.size != step.outputs:
        return
    weight, *bias = (np.asarray(constant(value), np.float64) for value in conv.inputs[1:] if value)
    scale, groups = step.weights().ravel(), attribute(conv, "group", 1)
    # Its weights are (inputs, outputs / groups, ...), the other way round from a Conv's.
    factors = scale.reshape(groups, 1, -1, *[1] * step.axes)
    scaled = (weight.reshape(groups, -1, *weight.shape[1:]) * factors).reshape(weight.shape)
    shift = step.bias.ravel() + scale * sum(bias)
    folded = edit("ConvTranspose", operand(conv, 0), scaled, shift, **conv.attributes)
    edit.replace({node.outputs[0]: folded})
