"""Splitting off the part of a graph that depends only on inputs that rarely change."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgeyard.errors import InputError, format_list
from edgeyard.passes.core.manager import Changes, Pass
from edgeyard.passes.core.nodes import is_constant, is_static, mark_static, static_dims


class StaticSplit:
    """The two passes behind `--static-input`.

    Run `mark` before the folds, so that they move work to the static part, and `split` after them.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        # After `split`, the part of the graph that depends only on those inputs.
        self.model: ir.Model | None = None
        self.mark = Pass("mark static inputs", self._mark)
        self.split = Pass("split off static inputs", self._split)

    def _mark(self, model: ir.Model) -> Changes:
        for value in model.graph.inputs:
            value.meta["static"] = value.name in self.names
        mark_static(model.graph)
        return Changes(0)

    def _split(self, model: ir.Model) -> Changes:
        graph = model.graph
        self._mark(model)
        computed = [value for node in graph for value in node.outputs]
        crossing = [value for value in (*graph.inputs, *computed) if _crosses(value)]
        if not crossing or all(map(is_static, graph.outputs)):
            raise InputError(
                f"No output depends on both {format_list(self.names)} and another input, so "
                "there is nothing to split. Change --static-input."
            )
        if any(static_dims(value) is None for value in crossing):
            raise InputError(
                f"A tensor computed from {format_list(self.names)} has a dynamic dimension. "
                "Change --static-input."
            )
        self.model = static = model.clone()
        copies = ir.convenience.create_value_mapping(static.graph)
        static.graph.outputs.clear()
        for index, value in enumerate(crossing):
            name = f"static_{index}"
            static.graph.outputs.append(_copy(static.graph, copies[value.name or ""], name))
            graph.inputs.append(given := ir.val(name, value.dtype, value.shape))
            if value.is_graph_output():
                output, value.name = value.name or "", f"{name}.replaced"
                graph.outputs[graph.outputs.index(value)] = _copy(graph, given, output)
            value.replace_all_uses_with(given)
        for part, keeps_static in ((model, False), (static, True)):
            RemoveUnusedNodesPass()(part)
            inputs = part.graph.inputs
            inputs[:] = [value for value in inputs if (value.name in self.names) == keeps_static]
        return Changes(len(crossing))


def _crosses(value: ir.Value) -> bool:
    if is_constant(value) or not is_static(value):
        return False
    return value.is_graph_output() or not all(is_static(n.outputs[0]) for n in value.consumers())


def _copy(graph: ir.Graph, value: ir.Value, name: str) -> ir.Value:
    copy = ir.val(name, value.dtype, value.shape)
    graph.append(ir.node("Identity", [value], outputs=[copy], name=f"{name}.copy"))
    return copy
