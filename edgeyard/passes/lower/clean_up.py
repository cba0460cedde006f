"""onnxsim, as a last sweep for what the folds leave."""

import onnx_ir as ir
import onnx_ir.passes.common as common
import onnxsim

from edgeyard.passes.core.manager import Changes, Pass
from edgeyard.passes.core.nodes import is_float
from edgeyard.passes.core.support import lacking
from edgeyard.runtimes.target import Target

_LARGEST_SHOWN = 64


def clean_up(target: Target) -> Pass:
    def run(model: ir.Model) -> Changes:
        # The weights are shown as inputs: copying them in and out is most of onnxsim's time.
        shown = model.clone()
        weights = {
            name: value
            for name, value in model.graph.initializers.items()
            if is_float(value) and value.const_value and value.const_value.size > _LARGEST_SHOWN
        }
        for name in weights:
            value = shown.graph.initializers.pop(name)
            value.const_value = None
            shown.graph.inputs.append(value)
        proto, _ = onnxsim.simplify(ir.serde.serialize_model(shown), skip_fuse_bn=True)
        graph = ir.serde.deserialize_model(proto).graph
        removed = len(model.graph) - len(graph)
        # It also fuses, which can undo a lowering.
        if removed <= 0 or any(lacking(node, target) for node in graph.all_nodes()):
            return Changes(0)
        for value in list(graph.inputs):
            if value.name in weights:
                graph.inputs.remove(value)
                value.const_value = weights[value.name].const_value
                graph.register_initializer(value)
        model.graph = graph
        ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)
        return Changes(removed)

    return Pass("onnxsim", run)
