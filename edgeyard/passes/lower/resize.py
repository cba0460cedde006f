"""Lowering antialiased and cubic Resize to matrix products."""

import numpy as np
import onnx
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import attribute, constant, operand, optional, static_dims
from edgeyard.passes.core.support import lowering
from edgeyard.runtimes.onnx_runtime import evaluate


@lowering("lower Resize", {"Resize"})
def lower_resize(edit: Editor, node: ir.Node) -> None:
    """resize(x) = R·x·Cᵀ, with constant matrices R for the rows and C for the columns."""
    y = operand(node, 0)
    before, after = static_dims(y), static_dims(node.outputs[0])
    if not before or not after or len(before) < 2 or before[:-2] != after[:-2]:
        return
    cropping = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or "axes" in node.attributes:
        return
    y = edit("MatMul", y, _filter(edit, node, -1, before[-1], after[-1]).T)
    swap = [*range(len(before) - 2), len(before) - 1, len(before) - 2]
    y = edit("Transpose", y, perm=swap)
    y = edit("MatMul", y, _filter(edit, node, -2, before[-2], after[-2]).T)
    edit.replace({node.outputs[0]: edit("Transpose", y, perm=swap)})


def _filter(edit: Editor, node: ir.Node, axis: int, before: int, after: int) -> np.ndarray:
    """The (after, before) weights along one axis, found by resizing an identity matrix."""
    scales = None if optional(node, 3) else constant(optional(node, 2))
    amounts, inputs = np.array([1, before, 1, after]), ["x", "", "", "amounts"]
    if scales is not None:
        amounts, inputs = np.array([1, 1, 1, scales[axis]], np.float32), ["x", "", "amounts"]
    resize = onnx.helper.make_node("Resize", inputs, ["y"])
    resize.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = onnx.helper.make_graph([resize], "filter", [x], [y])
    graph.initializer.append(onnx.numpy_helper.from_array(amounts, "amounts"))
    imports = [onnx.helper.make_opsetid("", edit.opset)]
    model = onnx.helper.make_model_gen_version(graph, opset_imports=imports)
    impulses = np.eye(before, dtype=np.float32).reshape(1, before, 1, before)
    return evaluate(model.SerializeToString(), {"x": impulses})["y"][0, :, 0].T.astype(np.float64)
