"""Reading the operator, attributes, shapes and constants of nodes and values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

Dims = tuple[int | None, ...]


def op_type(node: ir.Node | None) -> str:
    """The operator's name, with its domain unless it is a standard one."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def module_of(node: ir.Node) -> str:
    """The path of the PyTorch module that a node came from, which is stored in its name."""
    return (node.name or "").rpartition("/")[0].lstrip("/")


def dims(value: ir.Value) -> Dims:
    """The shape, with None for a dynamic dimension. It is empty if the rank is unknown."""
    return tuple(size if isinstance(size, int) else None for size in value.shape or ())


def static_dims(value: ir.Value) -> tuple[int, ...] | None:
    """The shape, or None if any dimension is dynamic."""
    shape = value.shape
    return shape.numpy() if shape is not None and shape.is_static() else None


def is_float(value: ir.Value) -> bool:
    """Whether the tensor is FP16, FP32 or FP64."""
    return value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value, or `default` if the node does not set it."""
    found = node.attributes.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, or None if it is absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def constant(value: ir.Value | None) -> np.ndarray | None:
    """A constant's contents, or None. They are float64 if the running pass computed them."""
    if value is None or value.const_value is None:
        return None
    exact = value.meta.get("exact")
    return value.const_value.numpy() if exact is None else exact()


def is_constant(value: ir.Value | None) -> bool:
    """Whether the value is an initializer or another known constant."""
    return value is not None and value.const_value is not None


def has_constant_weights(node: ir.Node) -> bool:
    """Whether every input after the first is constant."""
    return all(map(is_constant, operands(node)[1:]))


def kernel_size(conv: ir.Node) -> tuple[int, ...]:
    """A convolution's kernel size, from the shape of its weight."""
    return tuple(size or 0 for size in dims(operand(conv, 1))[2:])


def is_static(value: ir.Value) -> bool:
    """Whether the value depends only on constants and on the inputs named by `--static-input`."""
    return is_constant(value) or value.meta.get("static", False)


def mark_static(nodes: Iterable[ir.Node]) -> None:
    """Propagate `is_static` through nodes that are in topological order."""
    for node in nodes:
        # A subgraph can read anything, and a random draw differs on every frame.
        opaque = op_type(node) in ("If", "Loop", "Scan") or op_type(node).startswith("Random")
        for output in node.outputs:
            output.meta["static"] = not opaque and all(map(is_static, operands(node)))


def private_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The producer of `value`, if it is of one of these types and `value` has one consumer."""
    node = value.producer()
    private = len(value.consumers()) == 1 and not value.is_graph_output()
    return node if private and op_type(node) in op_types else None


def split_constant(node: ir.Node) -> tuple[ir.Value, np.ndarray] | None:
    """The variable and the constant operand of a binary node, if it has one of each."""
    first, second = operand(node, 0), operand(node, 1)
    if is_constant(first) == is_constant(second):
        return None
    varying, fixed = (second, first) if is_constant(first) else (first, second)
    array = constant(fixed)
    assert array is not None
    return varying, array


def window(node: ir.Node, kernel: tuple[int, ...]) -> tuple[list[int], list[int], list[int]] | None:
    """A convolution's or a pool's strides, dilations and pads, with defaults made explicit."""
    count = len(kernel)
    strides = list(attribute(node, "strides", [1] * count))
    dilations = list(attribute(node, "dilations", [1] * count))
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME"):
        return strides, dilations, list(attribute(node, "pads", [0] * 2 * count))
    totals = []
    sizes = dims(operand(node, 0))[2:] or [None] * count
    for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        if size is None and stride > 1:
            return None
        totals.append(max(0, (taps - 1) * dilation - ((size or 1) - 1) % stride))
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return strides, dilations, smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller


def is_pointwise_conv(node: ir.Node) -> bool:
    """Whether a Conv is 1×1, with stride 1 and no padding."""
    kernel = kernel_size(node)
    geometry = window(node, kernel) if set(kernel) == {1} else None
    return geometry is not None and set(geometry[0]) == {1} and not any(geometry[2])


def reduced_axes(node: ir.Node) -> list[int] | None:
    """A reduction's axes, non-negative and sorted, from its input or its attribute."""
    rank = len(dims(operand(node, 0)))
    given = optional(node, 1)
    axes = attribute(node, "axes", []) if given is None else constant(given)
    if axes is None or not rank:
        return None
    if not len(axes):
        return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
    return sorted(int(axis) % rank for axis in axes)
