"""Running a reduced graph on the CPU: each operator computes in FP32, and its result is rounded.

It shows what a precision's range and resolution do to the answers. It says nothing of a device's
speed, nor of rounding inside an operator.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import GRAPH, Bundle
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.onnx_runtime import Session
from edgeyard.runtimes.operators import DATA_MOVEMENT, PRODUCTS

FLOAT, HALF, BFLOAT = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# These only move or pick values, so they leave nothing to round.
_EXACT = DATA_MOVEMENT | {"Concat", "DepthToSpace", "MaxPool", "Relu"}
_JITTER = (1.005, 1.02)


def cast_node(x: ir.Value, to: ir.DataType, name: str) -> ir.Node:
    """A Cast of `x`, whose output has that name."""
    y = ir.val(name, to, x.shape)
    return ir.node("Cast", [x], {"to": int(to)}, outputs=[y], name=f"{name}.to_{to.name.lower()}")


def retype(value: ir.Value, old: ir.DataType, new: ir.DataType) -> None:
    """Change the value's type, if it is `old`."""
    # Setting `dtype` would change a type object that copies of the graph share.
    if value.dtype == old:
        value.type = ir.TensorType(new)


def retype_attributes(node: ir.Node, old: ir.DataType, new: ir.DataType) -> None:
    """Change the type that a Cast or a ConstantOfShape, for instance, produces."""
    for name, found in list(node.attributes.items()):
        if name in ("to", "dtype") and found.value == old:
            node.attributes.add(ir.AttrInt64(name, int(new)))
        elif found.type == ir.AttributeType.TENSOR and found.value.dtype == old:
            tensor = ir.tensor(found.value.numpy().astype(new.numpy()))
            node.attributes.add(ir.AttrTensor(name, tensor))


def rounding_copy(model: ir.Model) -> ir.Model:
    """A copy in FP32, in which each result that was FP16 keeps its name and is rounded."""
    model = model.clone()
    top = model.graph
    fixed = {*top.inputs, *(value for value in top.outputs if value.dtype == HALF)}
    halves = [index for index, value in enumerate(top.outputs) if value.dtype == HALF]
    for graph in (top, *top.subgraphs()):
        for node in list(graph):
            retype_attributes(node, HALF, FLOAT)
            for value in node.outputs:
                if value.dtype == HALF:
                    retype(value, HALF, FLOAT)
                    if node.op_type not in _EXACT:
                        _round(graph, node, value)
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype == HALF and value not in fixed:
                retype(value, HALF, FLOAT)
                if value.const_value is not None:
                    value.const_value = ir.tensor(value.const_value.numpy().astype("float32"))
    for value in top.inputs:
        if value.dtype == HALF and (uses := value.uses()):
            top.insert_before(top[0], cast := cast_node(value, FLOAT, f"{value.name}.wide"))
            for node, index in uses:
                node.replace_input_with(index, cast.outputs[0])
    for index in halves:
        if (value := top.outputs[index]).dtype == FLOAT:
            name, value.name = value.name or "", f"{value.name}.wide"
            top.append(cast := cast_node(value, HALF, name))
            cast.name = f"{name}.narrowed"
            top.outputs[index] = cast.outputs[0]
    return model


def _round(graph: ir.Graph, node: ir.Node, value: ir.Value, to: ir.DataType = HALF) -> None:
    name, value.name = value.name or "", f"{value.name}.unrounded"
    down = cast_node(value, to, f"{name}.rounded")
    up = cast_node(down.outputs[0], FLOAT, name)
    value.replace_all_uses_with(up.outputs[0], replace_graph_outputs=True)
    down.replace_input_with(0, value)
    graph.insert_after(node, [down, up])


def session(model: ir.Model, threads: int | None = None) -> Session:
    """A backend that emulates this graph."""
    emulator = Session(ir.to_proto(rounding_copy(model)).SerializeToString(), threads)
    emulator.description = f"edgeyard's emulator on {emulator.description}"
    return emulator


def open_backend(bundle: Bundle, settings: Settings, jittered: bool = False) -> Backend:
    """Emulate a bundle. If `jittered`, INT8 activations round as another runtime's might."""
    model = ir.load(bundle.file(GRAPH))
    if bundle.manifest.floats == "bf16":  # which the runtime applies, so the graph does not show it
        _round_to_bf16(model.graph, bundle.manifest.fp32_nodes)
    if jittered:
        _jitter_scales(model.graph)
    return session(model, settings.threads)


def _jitter_scales(graph: ir.Graph) -> None:
    """Widen each activation's scale a little, which moves the thresholds of its rounding."""
    random = np.random.RandomState(0)
    for scale in dict.fromkeys(x.inputs[1] for x in graph if x.op_type == "QuantizeLinear"):
        if scale is not None and scale.const_value is not None:
            array = scale.const_value.numpy()
            wider = np.asarray(array * random.uniform(*_JITTER), array.dtype)
            scale.const_value = ir.tensor(wider, name=scale.name)


def _round_to_bf16(graph: ir.Graph, in_fp32: Collection[str]) -> None:
    for node in list(graph):
        exact = node.op_type in _EXACT or "Linear" in node.op_type or node.name in in_fp32
        if exact or node.outputs[0].dtype != FLOAT:
            continue
        for index, value in enumerate(node.inputs[:2] if node.op_type in PRODUCTS else ()):
            if value is not None and value.producer() is None:  # a weight, or the graph's input
                down = cast_node(value, BFLOAT, f"{node.name}.operand{index}")
                up = cast_node(down.outputs[0], FLOAT, f"{node.name}.operand{index}.wide")
                graph.insert_before(node, [down, up])
                node.replace_input_with(index, up.outputs[0])
        _round(graph, node, node.outputs[0], BFLOAT)
