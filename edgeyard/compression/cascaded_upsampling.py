"""Cascading a sum of upsampled feature maps, so that only one is upsampled to the full size."""

import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.core.nodes import attribute, op_type, operand, private_producer, static_dims


@node_pass("cascade upsampling", {"Add"})
def cascade_upsampling(edit: Editor, node: ir.Node) -> None:
    """up(a) + up(b) ≈ up(b + up(a)), where a is the smaller map.

    It is approximate because interpolating twice blurs slightly.
    """
    total = node.outputs[0]
    if private_producer(total, "Add") and op_type(total.consumers()[0]) == "Add":
        return  # start from the last Add of the sum
    terms, size = _terms(node), static_dims(total)
    resizes = [r for x in terms if (r := private_producer(x, "Resize")) and _upsamples(r, size)]
    resizes.sort(key=lambda resize: nodes.dims(operand(resize, 0)))
    if len(resizes) < 2:
        return
    running = operand(resizes[0], 0)
    for resize in resizes[1:]:
        larger = operand(resize, 0)
        if static_dims(running) != static_dims(larger):
            sizes = list(nodes.dims(larger))
            running = edit("Resize", running, None, None, sizes, **resizes[0].attributes)
        running = edit("Add", larger, running)
    running = edit.copy(resizes[-1], running, *resizes[-1].inputs[1:])
    for term in terms:
        if term.producer() not in resizes:
            running = edit("Add", term, running)
    edit.replace_if_cheaper({total: running})


def _terms(add: ir.Node) -> list[ir.Value]:
    inner = ((x, private_producer(x, "Add")) for x in nodes.operands(add))
    return [term for x, node in inner for term in (_terms(node) if node else [x])]


def _upsamples(resize: ir.Node, size: tuple[int, ...] | None) -> bool:
    before = static_dims(operand(resize, 0))
    usual = attribute(resize, "coordinate_transformation_mode", "half_pixel").endswith("half_pixel")
    linear = attribute(resize, "mode") == "linear" and usual and not attribute(resize, "axes")
    if not (linear and before and size and static_dims(resize.outputs[0]) == size):
        return False
    return before[:2] == size[:2] and all(a <= b for a, b in zip(before, size, strict=True))
