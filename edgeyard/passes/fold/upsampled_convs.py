"""Computing a 3×3 convolution of a nearest-upsampled tensor at the lower resolution."""

import itertools

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Refusal, node_pass
from edgeyard.passes.core.nodes import attribute, constant, kernel_size, operand, optional, window
from edgeyard.passes.core.resizes import Upsampling


def applies(conv: ir.Node, up: Upsampling) -> bool:
    """Whether this is a dense 3×3 with stride 1 and padding 1, after an integer upsampling."""
    plain = kernel_size(conv) == (3, 3) and attribute(conv, "group", 1) == 1
    return plain and bool(up.repeats) and window(conv, (3, 3)) == ([1, 1], [1, 1], [1, 1, 1, 1])


def draft(edit: Editor, up: Upsampling, weight: np.ndarray, bias: np.ndarray | None) -> ir.Value:
    """Draft the 2×2 convolution, DepthToSpace and Slice that equal the 3×3 after `up`.

    A 3×3 window covers at most 2×2 source pixels. The outputs that cover the same four become
    channels of one 2×2 convolution. Their blocks start one pixel early, which the Slice removes.
    """
    factor = up.repeats or 0
    phases = np.zeros((factor, factor, *weight.shape[:2], 2, 2))
    for row, column, down, across in itertools.product(*[range(factor)] * 2, *[range(3)] * 2):
        source = (int(row + down >= 2), int(column + across >= 2))
        phases[row, column, :, :, source[0], source[1]] += weight[:, :, down, across]
    kernel = phases.reshape(-1, weight.shape[1], 2, 2)
    biases = None if bias is None else np.tile(bias.astype(np.float64), factor**2)
    blocks = edit("Conv", up.small, kernel, biases, kernel_shape=[2, 2], pads=[1, 1, 1, 1])
    shifted = edit("DepthToSpace", blocks, blocksize=factor)
    return edit("Slice", shifted, [1, 1], [size + 1 for size in up.after], [2, 3])


@node_pass("move Conv before upsampling", {"Conv"})
def upsampled_convs(edit: Editor, node: ir.Node) -> None:
    """conv3×3(upsample(x), W) = crop(depth_to_space(conv2×2(x, W'))), at 4/9 of the MACs."""
    up = Upsampling.producing(operand(node, 0))
    if up is None or not applies(node, up) or not nodes.has_constant_weights(node):
        return
    weight = np.asarray(constant(operand(node, 1)))
    small = draft(edit, up, weight, constant(optional(node, 2)))
    if not edit.replace_if_cheaper({node.outputs[0]: small}):
        raise Refusal("the DepthToSpace would cost more than the smaller convolution saves")
