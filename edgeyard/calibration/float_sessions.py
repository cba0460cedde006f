"""Running an FP32 graph on the CPU to read its intermediate tensors."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgeyard.bundle import Tensors
from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.lower.deform_conv import lower_deform_conv
from edgeyard.runtimes.onnx_runtime import Session
from edgeyard.runtimes.target import SESSION

# Gives the per-frame graph's inputs, one sample at a time, and the same ones on each call.
Feeds = Callable[[], Iterable[Tensors]]


def session_with_outputs(model: ir.Model, names: Iterable[str]) -> Session:
    """Open a session on a copy of the model whose outputs are the named tensors."""
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    model.graph.outputs[:] = [values[name] for name in names]
    return float_session(model)


def activations(model: ir.Model, names: Iterable[str], feeds: Feeds) -> Iterator[Tensors]:
    """Yield the named tensors for each sample."""
    return map(session_with_outputs(model, names).infer, feeds())


def float_session(scratch: ir.Model) -> Session:
    """Open a CPU session on an FP32 graph, lowered for any target. It modifies `scratch`."""
    RemoveUnusedNodesPass()(scratch)
    PassManager(scratch).apply(lower_deform_conv(SESSION))
    return Session(ir.to_proto(scratch).SerializeToString(), optimise=True)
