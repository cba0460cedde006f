"""Converting a graph to an older opset.

Some compilers silently misread a newer opset, and neither PyTorch nor ONNX's converter converts
downwards reliably. So each node is checked against the older operator's schema.
"""

import numpy as np
import onnx
import onnx_ir as ir

from edgeyard.passes.core.building import add_constant
from edgeyard.passes.core.manager import Changes, Pass
from edgeyard.passes.core.nodes import attribute, constant, dims, op_type, optional
from edgeyard.passes.core.support import require_supported
from edgeyard.runtimes.target import Target

# Attributes that concern only FP8 types or training.
_IRRELEVANT = ("saturate", "round_mode")
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
# Attribute values, each with the opset that introduced it.
_NEWER_VALUES = (
    ("mode", "wrap", 19),
    ("coordinate_transformation_mode", "half_pixel_symmetric", 19),
    ("reduction", "max", 18),
    ("reduction", "min", 18),
)


def lower_opset(target: Target) -> Pass:
    """Convert to the target's opset, then fail if any node is still unsupported."""

    def run(model: ir.Model) -> Changes:
        graph, opset = model.graph, model.graph.opset_imports[""]
        older = min(opset, target.opset)
        stuck, rewrites = {}, int(older < opset)
        for node in graph.all_nodes():
            if older < opset and not node.domain and onnx.defs.has(node.op_type, older):
                _adapt(graph, node, opset, older)
                if problem := _fit_schema(node, opset, older):
                    stuck[node] = f"{node.op_type} with {problem} (newer than opset {older})"
            node.version = None
        require_supported(model, target, stuck)
        graph.opset_imports[""] = older
        domains = {"", *(node.domain for node in graph.all_nodes())}
        for domain in graph.opset_imports.keys() - domains:
            del graph.opset_imports[domain]
        # Older parsers refuse a newer file format, even where the graph would suit them.
        imports = [onnx.helper.make_opsetid("", older)]
        model.ir_version = onnx.helper.find_min_ir_version_for(imports)
        return Changes(rewrites)

    return Pass(f"lower to opset {target.opset}", run)


def _adapt(graph: ir.Graph, node: ir.Node, opset: int, older: int) -> None:
    if op_type(node).startswith("Reduce") and op_type(node) != "ReduceSum" and older < 18 <= opset:
        axes = constant(optional(node, 1))
        if optional(node, 1) is None or axes is not None:
            node.resize_inputs(1)
        if axes is not None and axes.size:
            node.attributes.add(ir.AttrInt64s("axes", axes.tolist()))
            node.attributes.pop("noop_with_empty_axes", None)
    elif op_type(node) == "Split" and older < 18 and "num_outputs" in node.attributes:
        sizes = [dims(part)[attribute(node, "axis", 0)] for part in node.outputs if dims(part)]
        if len(sizes) == len(node.outputs) and all(sizes):
            del node.attributes["num_outputs"]
            split = add_constant(graph, f"{node.name}.sizes", np.array(sizes, np.int64))
            node.resize_inputs(2)
            node.replace_input_with(1, split)
    elif op_type(node) == "Reshape" and (shape := constant(optional(node, 1))) is not None:
        if shape.all():
            node.attributes.pop("allowzero", None)
    elif op_type(node) == "AveragePool" and set(attribute(node, "dilations", [1])) == {1}:
        node.attributes.pop("dilations", None)
    elif op_type(node) == "GridSample" and older < 20 <= opset:
        mode = attribute(node, "mode", "linear")
        node.attributes.add(ir.AttrString("mode", _OLD_GRID_MODES.get(mode, mode)))


def _fit_schema(node: ir.Node, opset: int, older: int) -> str | None:
    """Drop default attributes that the older operator lacks. Return what cannot be converted."""
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (opset, older))
    for name in node.attributes.keys() - old.attributes.keys():
        default = new.attributes[name].default_value
        given = attribute(node, name)
        is_default = default.type and ir.serde.deserialize_attribute(default).value == given
        if not is_default and name not in _IRRELEVANT:
            return f"the attribute {name}"
        del node.attributes[name]
    if any(node.inputs[old.max_input :]):
        return f"the input {new.inputs[old.max_input].name}"
    node.resize_inputs(min(len(node.inputs), old.max_input))
    for name, value, since in _NEWER_VALUES:
        if attribute(node, name) == value and older < since:
            return f"{name} {value}"
    return None
