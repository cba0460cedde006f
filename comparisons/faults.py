"""Faults that converters and runtimes have, injected into a graph of any precision."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.nodes import attribute, constant, dims, op_type, operand


def append(value, op, *constants, **attributes):
    """Put a node behind `value`, for all its readers."""
    graph, name = value.graph or value.producer().graph, f"{value.name}.{op}"
    given = []
    for index, array in enumerate(map(np.asarray, constants)):
        array = array.astype(value.dtype.numpy()) if array.dtype.kind == "f" else array
        given.append(ir.val(f"{name}.{index}", const_value=ir.tensor(array)))
        graph.register_initializer(given[-1])
    result = ir.val(name, value.dtype, value.shape)
    if value.is_graph_output():
        result.name, value.name = value.name, name
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.append(ir.node(op, [value, *given], attributes, outputs=[result], name=f"{name}_"))
    graph.sort()
    return result


def change(value, function):
    """Change a constant, or the one that a DequantizeLinear reads."""
    value = value if constant(value) is not None else operand(value.producer(), 0)
    array = value.const_value.numpy()
    value.const_value = ir.tensor(
        np.ascontiguousarray(function(array), array.dtype), name=value.name
    )


def mask(shape, where):
    ones = np.ones(shape)
    ones[where] = 0
    return ones


def convs(graph):
    return [node for node in graph if op_type(node) == "Conv"]


def spatial(graph):
    return [node for node in convs(graph) if dims(operand(node, 1))[-1] > 1]


def of_kind(*kinds):
    return lambda graph: [node for node in graph if op_type(node) in kinds]


def biased(graph):
    return [node for node in convs(graph) if len(node.inputs) > 2]


def residuals(graph):
    return [x for x in of_kind("Add")(graph) if dims(x.inputs[0]) == dims(x.inputs[1])]


def bypass(node):
    node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)


def swap_channels(node):
    count = dims(node.outputs[0])[1]
    append(node.outputs[0], "Gather", np.r_[1, 0, 2:count][:count] % count, axis=1)


def swap_colours(value):
    append(value, "Gather", [2, 1, 0], axis=dims(value).index(3))


def shift_half_a_pixel(node):
    count = dims(node.outputs[0])[1]
    blend = np.full((count, 1, 2, 2), 0.25)
    append(node.outputs[0], "Conv", blend, group=count, pads=[0, 0, 1, 1], kernel_shape=[2, 2])


def pad_one_side(node):
    top, left, bottom, right = attribute(node, "pads")
    node.attributes.add(ir.AttrInt64s("pads", [0, 0, top + bottom, left + right]))


def dead_channels(node):
    count = dims(node.outputs[0])[1]
    append(node.outputs[0], "Mul", mask((count, 1, 1), slice(-max(1, count // 8), None)))


def unwritten_rows(node):
    height = dims(node.outputs[0])[2]
    append(node.outputs[0], "Mul", mask((height, 1), slice(-max(1, height // 8), None)))


def zero_scores(value):
    """A detector's scores, or else the last of the classes."""
    shape = dims(value)
    channels = slice(4, None) if value.name == "predictions" else slice(shape[1] * 3 // 4, None)
    append(
        value, "Mul", mask((shape[1], *[1] * (len(shape) - 2)), channels if shape[-1] > 1 else ...)
    )


def other_resize(node):
    linear = attribute(node, "mode") == "linear"
    node.attributes.add(ir.AttrString("mode", "nearest" if linear else "linear"))


def flush_small_weights(array):
    largest = np.abs(array.astype(float)).max(tuple(range(1, array.ndim)), keepdims=True)
    return np.where(np.abs(array.astype(float)) < largest / 6, 0, array)


def scores(graph):
    return [value for value in graph.outputs if not value.name.startswith(("bbox", "kps"))]


# Each fault's name, the places that it can strike, and what it does to one.
FAULTS = {
    "dropped bias": (biased, lambda node: change(node.inputs[2], np.zeros_like)),
    "swapped colours": (lambda graph: graph.inputs[:1], swap_colours),
    "two swapped channels": (convs, swap_channels),
    "half-pixel shift": (spatial, shift_half_a_pixel),
    "zeroed scores": (scores, zero_scores),
    "clipped sums": (convs, lambda node: append(node.outputs[0], "Min", 1.0)),
    "kernel's axes swapped": (spatial, lambda x: change(x.inputs[1], lambda w: w.swapaxes(2, 3))),
    "softmax on a wrong axis": (
        of_kind("Softmax"),
        lambda x: x.attributes.add(ir.AttrInt64("axis", 2)),
    ),
    "dropped ReLU": (of_kind("Relu"), bypass),
    "dropped shortcut": (residuals, bypass),
    "padding on one side": (spatial, pad_one_side),
    "scale off by a fifth": (convs, lambda node: append(node.outputs[0], "Mul", 1.2)),
    "dead block of channels": (convs, dead_channels),
    "unwritten rows": (spatial, unwritten_rows),
    "wrong interpolation": (of_kind("Resize"), other_resize),
    "small weights flushed": (convs, lambda node: change(node.inputs[1], flush_small_weights)),
}


def mutations(graph, depths):
    """Each fault that the graph has a place for, with each of those shares of its depth."""
    for name, (places, _) in FAULTS.items():
        count = len(places(graph))
        for depth in {int(depth * count): depth for depth in depths}.values() if count else ():
            yield name, depth


def inject(model, name, depth):
    """Changes `model`, and returns it."""
    places, strike = FAULTS[name]
    found = places(model.graph)
    strike(found[int(depth * len(found))])
    return model
