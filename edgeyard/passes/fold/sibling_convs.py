"""Merging convolutions that have the same input and geometry, so that the input is read once."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Refusal, node_pass
from edgeyard.passes.core.nodes import attribute, constant, op_type, operand, optional, window


def _geometry(node: ir.Node) -> object:
    if op_type(node) != "Conv" or attribute(node, "group", 1) != 1:
        return None
    if not nodes.has_constant_weights(node):
        return None
    kernel = nodes.kernel_size(node)
    return (geometry := window(node, kernel)) and (kernel, geometry)


@node_pass("merge sibling convolutions", {"Conv"})
def sibling_convs(edit: Editor, node: ir.Node) -> None:
    """conv(x, W₁), conv(x, W₂) = split(conv(x, concat(W₁, W₂)))."""
    x, geometry, siblings = operand(node, 0), _geometry(node), []
    for other in x.consumers() if geometry else ():
        if other.graph is node.graph and _geometry(other) == geometry:
            if edit.position(other.outputs[0]) < edit.position(node.outputs[0]):
                return  # the merge was tried at the first sibling
            siblings.append(other)
    if len(siblings) < 2:
        return
    weights = [np.asarray(constant(operand(conv, 1))) for conv in siblings]
    biases = [
        np.zeros(len(weight)) if (bias := constant(optional(conv, 2))) is None else bias
        for conv, weight in zip(siblings, weights, strict=True)
    ]
    merged = edit("Conv", x, np.concatenate(weights), np.concatenate(biases), **node.attributes)
    parts = edit.several(len(siblings), "Split", merged, [len(bias) for bias in biases], axis=1)
    if not edit.replace_if_cheaper({c.outputs[0]: y for c, y in zip(siblings, parts, strict=True)}):
        raise Refusal("splitting the merged output would cost more than reading the input again")
