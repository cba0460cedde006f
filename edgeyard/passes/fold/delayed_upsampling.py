"""Moving per-pixel operators in front of an upsampling, where they process fewer pixels."""

import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Refusal, node_pass
from edgeyard.passes.core.nodes import attribute, dims, op_type, operands, reduced_axes
from edgeyard.passes.core.resizes import Upsampling
from edgeyard.runtimes.operators import ACTIVATIONS, REDUCTIONS

_UNARY = ACTIVATIONS - {"PRelu"} | {"Abs", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sqrt"}
_BROADCASTING = {"Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"}
_ALONG_AN_AXIS = {"Concat", "LogSoftmax", "Softmax"}


def _is_per_pixel(node: ir.Node, upsampled: list[ir.Value]) -> bool:
    rank = len(dims(upsampled[0]))
    others = [value for value in operands(node) if value not in upsampled]
    if op_type(node) in _BROADCASTING:
        return len(dims(node.outputs[0])) == rank and all(
            value.shape is not None and set(dims(value)[2 - rank :]) <= {1} for value in others
        )
    if op_type(node) in _ALONG_AN_AXIS:
        return not others and attribute(node, "axis", -1) % rank == 1
    if upsampled != [node.inputs[0]]:
        return False
    if op_type(node) in REDUCTIONS:
        return reduced_axes(node) == [1] and bool(attribute(node, "keepdims", 1))
    if op_type(node) == "Conv":
        return nodes.is_pointwise_conv(node)
    return not attribute(node, "training_mode")


def _is_affine(node: ir.Node, upsampled: list[ir.Value]) -> bool:
    """Whether the node commutes with interpolation. A shift does, as the weights sum to 1."""
    if op_type(node) in ("Mul", "Div"):
        return len(upsampled) == 1 and (op_type(node) == "Mul" or upsampled[0] is node.inputs[0])
    return op_type(node) in ("Add", "BatchNormalization", "Concat", "Conv", "Neg", "Sub")


@node_pass(
    "move upsampling later",
    {"BatchNormalization", "Conv", *_UNARY, *_BROADCASTING, *REDUCTIONS, *_ALONG_AN_AXIS},
)
def delay_upsampling(edit: Editor, node: ir.Node) -> None:
    """f(upsample(x)) = upsample(f(x)), where f works on each pixel separately.

    This holds for any such f with nearest-neighbour upsampling, and for an affine f with the
    others.
    """
    found = {value: up for value in operands(node) if (up := Upsampling.producing(value))}
    if not found or len(node.outputs) > 1:
        return
    first, *others = found.values()
    upsampled = [value for value in operands(node) if value in found]
    if not all(map(first.same_as, others)) or not _is_per_pixel(node, upsampled):
        return
    if not first.is_nearest and not _is_affine(node, upsampled):
        raise Refusal(f"{op_type(node)} is not linear, so it stays after the upsampling")
    inputs = [found[value].small if value in found else value for value in node.inputs]
    small = edit.copy(node, *inputs)
    if not edit.replace_if_cheaper({node.outputs[0]: first.apply(edit, small)}):
        raise Refusal("upsampling its output would cost more than the move saves")
