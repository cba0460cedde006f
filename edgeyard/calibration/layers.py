"""The layers that can run in INT8, each seen as a matrix product."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.nodes import attribute, op_type, operand, optional, static_dims

LAYER_KINDS = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class WeightedLayer:
    """A Conv, a Gemm, or a MatMul by a constant."""

    node: ir.Node

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_conv(self) -> bool:
        return op_type(self.node) == "Conv"

    @property
    def channel_axis(self) -> int:
        """Of its input and of its result."""
        return 1 if self.is_conv else len(nodes.dims(self.input)) - 1

    @property
    def output_axis(self) -> int:
        """The axis of its weight that runs along the output channels."""
        return 0 if self.is_conv or attribute(self.node, "transB") else 1

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def takes_bias(self) -> bool:
        return op_type(self.node) != "MatMul"

    def matrix(self) -> np.ndarray:
        """(groups, outputs, inputs × taps)."""
        weight = np.moveaxis(np.asarray(nodes.constant(operand(self.node, 1))), self.output_axis, 0)
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def as_weight(self, matrix: np.ndarray) -> np.ndarray:
        if self.output_axis:
            return np.ascontiguousarray(matrix[0].T)
        return matrix.reshape(static_dims(operand(self.node, 1)) or ())

    def input_gains(self) -> np.ndarray:
        """The size of the weights on each input channel."""
        channels = nodes.dims(self.input)[self.channel_axis] or 0
        return np.sqrt(np.square(self.matrix()[0]).sum(0).reshape(channels, -1).sum(1))

    def bias(self) -> np.ndarray:
        given = nodes.constant(optional(self.node, 2))
        outputs = nodes.dims(operand(self.node, 1))[self.output_axis] or 0
        return np.zeros(outputs, np.float32) + (0 if given is None else given.ravel())

    def set_constant(self, index: int, array: np.ndarray) -> None:
        """Its own copy, since layers can share a weight."""
        self.node.resize_inputs(max(len(self.node.inputs), index + 1))
        self.node.replace_input_with(index, new_constant(self.node, f"w{index}", array))

    def patches(self, x: np.ndarray, most: int, random: np.random.RandomState) -> np.ndarray:
        """What it multiplies by at up to `most` places: (groups, inputs × taps, places)."""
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
    return [WeightedLayer(node) for node in graph if _is_layer(node)]


def _is_layer(node: ir.Node) -> bool:
    if op_type(node) not in LAYER_KINDS or not nodes.has_constant_weights(node):
        return False
    x, weight = operand(node, 0), operand(node, 1)
    known = all(static_dims(value) for value in (x, weight, node.outputs[0]))
    if not known or nodes.is_constant(x) or x.dtype != ir.DataType.FLOAT:
        return False
    if len(nodes.dims(weight)) > 4 and attribute(node, "group", 1) > 1:
        return False  # on AVX2, OpenVINO pads such a layer's bytes with the wrong zero
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    bias = optional(node, 2)
    by_channel = bias is None or math.prod((static_dims(bias) or ())[:-1]) == 1
    matrix = len(nodes.dims(weight)) == 2 and not attribute(node, "transA") and plain and by_channel
    return matrix or op_type(node) == "Conv"


def new_constant(reader: ir.Node, role: str, array: np.ndarray) -> ir.Value:
    assert reader.graph is not None
    name = f"{reader.name}.{role}"
    while name in reader.graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(array, order="C"))
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    reader.graph.register_initializer(value)
    return value
