"""Converting an FP16 source graph to FP32, which the passes work in."""

import onnx_ir as ir

from edgeyard.passes.core.nodes import attribute, is_constant, op_type, operands
from edgeyard.runtimes.emulator import FLOAT, HALF, cast_node, retype, retype_attributes


def computes_in_fp16(graph: ir.Graph) -> bool:
    """Whether any activation is FP16. FP16 weights that are cast to FP32 do not count."""
    return any(value.dtype == HALF for value in graph.inputs) or any(
        attribute(node, "to") == HALF
        if op_type(node) == "Cast"
        else any(is_constant(x) and x.dtype == HALF for x in operands(node))
        for node in graph.all_nodes()
    )


def widen_to_fp32(top: ir.Graph, keep_io_types: bool) -> None:
    """Make every FP16 tensor FP32. With `keep_io_types`, the inputs and outputs stay FP16."""
    kept = {x for x in (*top.inputs, *top.outputs) if keep_io_types and x.dtype == HALF}
    for graph in (top, *top.subgraphs()):
        for node in graph:
            retype_attributes(node, HALF, FLOAT)
        for value in ir.convenience.create_value_mapping(graph, include_subgraphs=False).values():
            retype(value, HALF, FLOAT)
            if value.const_value is not None and value.const_value.dtype == HALF:
                value.const_value = ir.tensor(value.const_value.numpy().astype("float32"))
    for value in (x for x in top.inputs if x in kept):
        cast = cast_node(value, FLOAT, f"{value.name}.widened")
        cast.name = f"{value.name}.from_fp16"
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        retype(value, FLOAT, HALF)
        top.insert_before(top[0], cast)
    for index, value in enumerate(top.outputs):
        if value in kept and not value.is_graph_input():
            name, value.name = value.name or "", f"{value.name}.widened"
            top.append(cast := cast_node(value, HALF, name))
            top.outputs[index] = cast.outputs[0]
