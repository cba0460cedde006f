"""The passes that only the OAK needs."""

import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Pass, node_pass
from edgeyard.passes.core.nodes import op_type, operand, static_dims
from edgeyard.targets.oak.narrow_rows import narrow_rows


@node_pass("unfuse 2-D LayerNorm", {"Div"})
def unfuse_layer_norm(edit: Editor, node: ir.Node) -> None:
    """Divide in 3-D. The compiler would fuse the norm into a layer that then refuses 2-D input."""
    shapes = [static_dims(operand(node, index)) or () for index in (0, 1)]
    centred, root = (operand(node, index).producer() for index in (0, 1))
    if not centred or (op_type(centred), op_type(root)) != ("Sub", "Sqrt"):
        return
    if op_type(operand(centred, 1).producer()) == "ReduceMean" and {*map(len, shapes)} == {2}:
        x, deviation = (edit("Reshape", operand(node, i), [1, *shapes[i]]) for i in (0, 1))
        y = node.outputs[0]
        edit.replace({y: edit("Reshape", edit("Div", x, deviation), static_dims(y))})


def passes() -> list[Pass]:
    """They run in this order."""
    return [narrow_rows, unfuse_layer_norm]
