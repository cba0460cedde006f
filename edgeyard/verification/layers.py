"""Finding the layer at which FP16 first goes wrong."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgeyard.bundle import Tensors
from edgeyard.runtimes import emulator
from edgeyard.runtimes.onnx_runtime import evaluate
from edgeyard.tasks.metrics import agreement
from edgeyard.verification.compare import is_finite

# Layers compared in one run. All at once would hold every activation twice over.
_BATCH = 48


def first_diverging_layer(
    full: ir.Model, half: ir.Model, feeds: Tensors, limit: float
) -> str | None:
    """Name the first layer whose FP16 result is past `limit`. The graphs share node names."""
    halves = {node.name for node in half.graph if node.outputs[0].dtype == ir.DataType.FLOAT16}
    names = [node.name or "" for node in full.graph if node.name in halves]
    weighted = {node.name for node in full.graph if node.op_type in ("Conv", "Gemm", "MatMul")}
    suspect = None
    for start in range(0, len(names), _BATCH):
        batch = names[start : start + _BATCH]
        expected = evaluate(_exposing(full, batch), feeds).values()
        actual = evaluate(_exposing(half, batch), feeds).values()
        for name, rounded, exact in zip(batch, actual, expected, strict=True):
            if not is_finite(exact):
                continue  # a mask of -inf
            if not is_finite(rounded):
                largest = abs(exact).max()
                return f"{name}, which is not finite in FP16 (in FP32 it reaches {largest:.3g})"
            if (error := agreement.error(rounded, exact)) > limit:
                found = f"{name}, whose relative L2 error is {error:.2g}"
                # A Floor can jump harmlessly. An error that reaches a layer's result has spread.
                if name in weighted:
                    return found
                suspect = suspect or found
    return suspect


def _exposing(model: ir.Model, names: list[str]) -> bytes:
    model = model.clone()
    nodes = {node.name: node for node in model.graph}
    model.graph.outputs[:] = [nodes[name].outputs[0] for name in names]
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(emulator.rounding_copy(model)).SerializeToString()
