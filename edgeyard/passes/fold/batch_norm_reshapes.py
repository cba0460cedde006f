"""Moving a BatchNorm past reshapes, transposes and global pooling, to a layer it can fold into."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.core.nodes import attribute, op_type, operand, private_producer, static_dims
from edgeyard.passes.fold import affine_nodes
from edgeyard.passes.fold.affine import Affine
from edgeyard.passes.fold.affine_nodes import Layout
from edgeyard.runtimes.operators import RESHAPES, WEIGHTED

_VIEWS = RESHAPES | {"Transpose"}
_MOST_VIEWS = 4


@node_pass("move BatchNorm past reshapes", {"BatchNormalization"})
def move_batch_norm(edit: Editor, norm: ir.Node) -> None:
    """reshape(s·x + b) = s'·reshape(x) + b', where s' and b' follow the channels to their new axis.

    The BatchNorm moves back to the preceding layer if it can, and otherwise on to the next one.
    """
    shape = static_dims(operand(norm, 0))
    step = affine_nodes.read(norm, Layout(len(shape), 1)) if shape else None
    if shape and step:
        # Label each element with its channel, to see where the reshapes take it.
        channels = np.arange(shape[1], dtype=np.int32).reshape(step.bias.shape)
        labels = np.broadcast_to(channels, shape)
        if not _move_back(edit, norm, step, labels):
            _move_forward(edit, norm, step, labels)


def _move_back(edit: Editor, norm: ir.Node, step: Affine, labels: np.ndarray) -> bool:
    views, x = list[ir.Node](), operand(norm, 0)
    while len(views) < _MOST_VIEWS and (view := private_producer(x, *_VIEWS)) and _is_sized(view):
        views.insert(0, view)
        x, labels = operand(view, 0), _viewed(labels, view, backwards=True)
    layer = _producing_layer(x) if views else None
    y = _normalised(edit, x, step, labels, layer) if layer else None
    if y is not None:
        edit.replace({norm.outputs[0]: _through(edit, views, y)})
    return y is not None


def _move_forward(edit: Editor, norm: ir.Node, step: Affine, labels: np.ndarray) -> None:
    views, reader = list[ir.Node](), _only_reader(norm)
    if reader and op_type(reader) == "GlobalAveragePool":
        views, labels = [reader], labels.max(tuple(range(2, labels.ndim)), keepdims=True)
        reader = _only_reader(reader)
    while len(views) < _MOST_VIEWS and reader and op_type(reader) in _VIEWS and _is_sized(reader):
        views, labels = [*views, reader], _viewed(labels, reader)
        reader = _only_reader(reader)
    if not views or not reader or op_type(reader) not in WEIGHTED:
        return
    if len(affine_nodes.varying_inputs(reader)) == 1:
        moved = _through(edit, views, operand(norm, 0))
        if y := _normalised(edit, moved, step, labels, reader):
            edit.anchor = views[-1]
            edit.replace({views[-1].outputs[0]: y})


def _normalised(
    edit: Editor, x: ir.Value, step: Affine, labels: np.ndarray, layer: ir.Node
) -> ir.Value | None:
    """Draft the BatchNorm on `x`, if its channels lie along the layer's channel axis."""
    axis = 1 if "Conv" in op_type(layer) else labels.ndim - 1
    along = labels[tuple(slice(None if other == axis else 1) for other in range(labels.ndim))]
    if not (labels == along).all():
        return None
    return edit("Add", edit("Mul", x, step.weights().ravel()[along]), step.bias.ravel()[along])


def _through(edit: Editor, views: list[ir.Node], x: ir.Value) -> ir.Value:
    for view in views:
        x = edit.copy(view, x, *view.inputs[1:])
    return x


def _only_reader(node: ir.Node) -> ir.Node | None:
    y = node.outputs[0]
    reader = y.consumers()[0] if private_producer(y, op_type(node)) else None
    return reader if reader and reader.graph is node.graph and reader.inputs[0] is y else None


def _is_sized(view: ir.Node) -> bool:
    return bool(static_dims(operand(view, 0)) and static_dims(view.outputs[0]))


def _viewed(labels: np.ndarray, view: ir.Node, backwards: bool = False) -> np.ndarray:
    if op_type(view) != "Transpose":
        return labels.reshape(static_dims(operand(view, 0) if backwards else view.outputs[0]) or ())
    order = attribute(view, "perm", range(labels.ndim)[::-1])
    return labels.transpose(np.argsort(order) if backwards else order)


def _producing_layer(x: ir.Value) -> ir.Node | None:
    """The layer that produces `x`, directly or through an Add of its bias."""
    bias = private_producer(x, "Add")
    varying = affine_nodes.varying_inputs(bias) if bias else [x]
    layer = private_producer(varying[0], *WEIGHTED) if len(varying) == 1 else None
    return layer if layer and affine_nodes.varying_inputs(layer) == [layer.inputs[0]] else None
