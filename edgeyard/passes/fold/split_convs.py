"""Splitting a convolution of a concatenation into a sum of convolutions, if that costs less."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Refusal, node_pass
from edgeyard.passes.core.nodes import constant, dims, is_pointwise_conv, op_type, operand
from edgeyard.passes.core.resizes import Upsampling
from edgeyard.passes.fold import upsampled_convs


@node_pass("split Conv over Concat", {"Conv"})
def split_convs(edit: Editor, node: ir.Node) -> None:
    """conv(concat(a, b), W) = conv(a, W₁) + conv(b, W₂), with W split along its input channels.

    This avoids the copy, and an upsampled input can then be convolved at its lower resolution.
    """
    concat = operand(node, 0).producer()
    if concat is None or op_type(concat) != "Concat" or nodes.attribute(node, "group", 1) != 1:
        return
    parts, rank = nodes.operands(concat), len(dims(operand(node, 1)))
    if not nodes.has_constant_weights(node) or nodes.attribute(concat, "axis") % rank != 1:
        return
    if len(parts) < 2 or not all(len(dims(part)) == rank and dims(part)[1] for part in parts):
        return
    shrinkable = [index for index, part in enumerate(parts) if _upsampling(node, part)]
    others = [index for index in range(len(parts)) if index not in shrinkable]
    plans = [[[index] for index in range(len(parts))]]
    if shrinkable and len(others) > 1:
        plans.insert(0, [others, *([index] for index in shrinkable)])
    for plan in plans:
        if edit.replace_if_cheaper({node.outputs[0]: _draft(edit, node, parts, plan)}):
            return
    raise Refusal("adding up one Conv for each input would cost more than the Concat")


def _upsampling(conv: ir.Node, part: ir.Value) -> Upsampling | None:
    up = Upsampling.producing(part)
    return up if up and (is_pointwise_conv(conv) or upsampled_convs.applies(conv, up)) else None


def _draft(edit: Editor, conv: ir.Node, parts: list[ir.Value], plan: list[list[int]]) -> ir.Value:
    ends = np.cumsum([dims(part)[1] or 0 for part in parts])
    slices = np.split(np.asarray(constant(operand(conv, 1))), ends[:-1], axis=1)
    bias, total = nodes.optional(conv, 2), None
    for group in plan:
        weight = np.concatenate([slices[index] for index in group], axis=1)
        x = parts[group[0]]
        if len(group) > 1:
            x = edit("Concat", *(parts[index] for index in group), axis=1)
        up = _upsampling(conv, x)
        if up is None:
            y = edit("Conv", x, weight, bias, **conv.attributes)
        elif is_pointwise_conv(conv):
            y = up.apply(edit, edit("Conv", up.small, weight, bias, **conv.attributes))
        else:
            y = upsampled_convs.draft(edit, up, weight, constant(bias))
        bias, total = None, y if total is None else edit("Add", total, y)
    assert total is not None
    return total
