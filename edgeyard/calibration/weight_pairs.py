"""Bounding INT8 weights so that no CPU's kernel can saturate.

Without VNNI, x86 kernels add the products of input channels 2i and 2i + 1 in 16 bits. An activation
is at most 255, so two such weights of one sign may add up to 128. Large weights are seldom
neighbours, so this costs far less accuracy than 7-bit weights do.
"""

import numpy as np
import onnx_ir as ir

from edgeyard.calibration.layers import LAYER_OPS, WeightedLayer
from edgeyard.passes.core.nodes import constant, op_type, operand, optional
from edgeyard.runtimes.operators import QDQ
from edgeyard.runtimes.saturation import CANNOT_SATURATE, is_quantised_op

LARGEST_PAIR = 128


def partners(matrix: np.ndarray, channels: int) -> np.ndarray:
    """For each weight in a layer's matrix, the weight that a kernel pairs it with.

    With an odd number of `channels` in a group, kernels differ in how they pair them. Each weight
    is then its own partner, which bounds it to half of the limit.
    """
    if channels % 2:
        return matrix
    pairs = matrix.reshape(*matrix.shape[:2], channels // 2, 2, -1)
    return pairs[..., ::-1, :].reshape(matrix.shape)


def pair_sums(matrix: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """The largest magnitude of each pair's sum, for activations from 0 to 1."""
    return np.maximum(np.abs(matrix), np.abs(matrix + partner))


def largest_allowed(matrix: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """The largest value that each weight may round to. A pair shares its headroom equally."""
    return LARGEST_PAIR // 2 + np.rint((matrix.clip(0) - partner.clip(0)) / 2)


def saturation_facts(graph: ir.Graph) -> dict[str, str]:
    """The manifest's `target_facts` that say that no weights can saturate, if that is true."""
    quantised = [node for node in graph.all_nodes() if is_quantised_op(node.op_type)]
    return dict(CANNOT_SATURATE) if quantised and all(map(_is_safe, quantised)) else {}


def _is_safe(node: ir.Node) -> bool:
    if op_type(node) not in QDQ:
        return False
    weight, zero = constant(operand(node, 0)), constant(optional(node, 2))
    if weight is None:
        return zero is not None and zero.dtype == np.uint8
    if weight.dtype != np.int8 or zero is None or zero.any():
        return False
    return all(
        op_type(reader) in LAYER_OPS and index == 1 and _pairs_fit(WeightedLayer(reader), weight)
        for reader, index in node.outputs[0].uses()
    )


def _pairs_fit(layer: WeightedLayer, weight: np.ndarray) -> bool:
    if not layer.is_conv and weight.ndim != 2:
        return False
    rows = np.moveaxis(weight, layer.output_axis, 0).astype(np.int16)
    matrix = rows.reshape(1, len(rows), -1)
    return bool(pair_sums(matrix, partners(matrix, rows.shape[1])).max() <= LARGEST_PAIR)
