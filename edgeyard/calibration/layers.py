"""The layers that can run in INT8, each seen as a matrix product."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import building, nodes
from edgeyard.passes.core.nodes import attribute, op_type, operand, optional, static_dims

LAYER_OPS = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class WeightedLayer:
    """A Conv, Gemm or MatMul with constant weights."""

    node: ir.Node

    @property
    def name(self) -> str:
        """The node's name."""
        return self.node.name or ""

    @property
    def input(self) -> ir.Value:
        """The activation that it reads."""
        return operand(self.node, 0)

    @property
    def is_conv(self) -> bool:
        """Whether it is a Conv."""
        return op_type(self.node) == "Conv"

    @property
    def channel_axis(self) -> int:
        """The channel axis of its input and of its output."""
        return 1 if self.is_conv else len(nodes.dims(self.input)) - 1

    @property
    def output_axis(self) -> int:
        """The axis of its weight that runs along the output channels."""
        return 0 if self.is_conv or attribute(self.node, "transB") else 1

    @property
    def groups(self) -> int:
        """The number of groups, which is 1 for a matrix product."""
        return attribute(self.node, "group", 1)

    @property
    def takes_bias(self) -> bool:
        """Whether the operator has an input for a bias."""
        return op_type(self.node) != "MatMul"

    def matrix(self) -> np.ndarray:
        """Its weights as (groups, outputs, inputs × taps)."""
        weight = np.moveaxis(np.asarray(nodes.constant(operand(self.node, 1))), self.output_axis, 0)
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def as_weight(self, matrix: np.ndarray) -> np.ndarray:
        """The inverse of `matrix`: an array in the shape of the node's weight."""
        if self.output_axis:
            return np.ascontiguousarray(matrix[0].T)
        return matrix.reshape(static_dims(operand(self.node, 1)) or ())

    def input_gains(self) -> np.ndarray:
        """The L2 norm of the weights on each input channel."""
        channels = nodes.dims(self.input)[self.channel_axis] or 0
        return np.sqrt(np.square(self.matrix()[0]).sum(0).reshape(channels, -1).sum(1))

    def bias(self) -> np.ndarray:
        """Its bias for each output channel, or zeros."""
        given = nodes.constant(optional(self.node, 2))
        outputs = nodes.dims(operand(self.node, 1))[self.output_axis] or 0
        return np.zeros(outputs, np.float32) + (0 if given is None else given.ravel())

    def set_constant(self, index: int, array: np.ndarray) -> None:
        """Replace an input with a new constant, since other layers may share the old one."""
        self.node.resize_inputs(max(len(self.node.inputs), index + 1))
        self.node.replace_input_with(index, new_constant(self.node, f"w{index}", array))

    def patches(self, x: np.ndarray, most: int, random: np.random.RandomState) -> np.ndarray:
        """The im2col patches of `x` at up to `most` positions: (groups, inputs × taps, count)."""
        if not self.is_conv:
            rows = x.reshape(-1, x.shape[-1])
            return rows[random.permutation(len(rows))[:most]].T[None]
        kernel = nodes.kernel_size(self.node)
        strides, dilations, pads = nodes.window(self.node, kernel) or ([], [], [])
        sizes = (len(x), *(static_dims(self.node.outputs[0]) or ())[2:])
        count = math.prod(sizes)
        places = np.arange(count) if count <= most else random.randint(count, size=most)
        image, *at = np.unravel_index(places, sizes)
        taps = np.indices(kernel).reshape(len(kernel), -1, 1)
        index = [at[d] * strides[d] + taps[d] * dilations[d] - pads[d] for d in range(len(kernel))]
        inside = np.all([(i >= 0) & (i < n) for i, n in zip(index, x.shape[2:], strict=True)], 0)
        flat = np.ravel_multi_index([image + 0 * index[0], *index], (len(x), *x.shape[2:]), "clip")
        picked = x.swapaxes(0, 1).reshape(x.shape[1], -1).take(flat, 1) * inside
        return picked.reshape(self.groups, -1, len(places))


def find_layers(graph: ir.Graph) -> list[WeightedLayer]:
    """List the layers that can run in INT8."""
    return [WeightedLayer(node) for node in graph if _is_layer(node)]


def _is_layer(node: ir.Node) -> bool:
    if op_type(node) not in LAYER_OPS or not nodes.has_constant_weights(node):
        return False
    x, weight = operand(node, 0), operand(node, 1)
    known = all(static_dims(value) for value in (x, weight, node.outputs[0]))
    if not known or nodes.is_constant(x) or x.dtype != ir.DataType.FLOAT:
        return False
    if len(nodes.dims(weight)) > 4 and attribute(node, "group", 1) > 1:
        return False  # on AVX2, one runtime pads grouped 3-D layers with the wrong zero point
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    bias = optional(node, 2)
    by_channel = bias is None or math.prod((static_dims(bias) or ())[:-1]) == 1
    matrix = len(nodes.dims(weight)) == 2 and not attribute(node, "transA") and plain and by_channel
    return matrix or op_type(node) == "Conv"


def new_constant(reader: ir.Node, role: str, array: np.ndarray) -> ir.Value:
    """Add a constant to `reader`'s graph, named after `reader` and `role`."""
    assert reader.graph is not None
    return building.add_constant(reader.graph, f"{reader.name}.{role}", array)
