"""Low-rank factorisation of large 1×1 convolutions, from their activations on real samples."""

import numpy as np
import onnx_ir as ir

from edgeyard.calibration.float_sessions import Feeds, activations
from edgeyard.calibration.layers import WeightedLayer, find_layers
from edgeyard.calibration.observers import POSITIONS, Moments
from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor

MOST_VARIANCE_LOST, MOST_MACS_LEFT = 0.005, 0.6
SMALLEST_SIDE, LARGEST_SIDE = 192, 2048
# With fewer sampled positions, the covariance would understate the rank.
POSITIONS_PER_CHANNEL = 2
_CHANNEL_BLOCK = 32


def factorise(model: ir.Model, feeds: Feeds, samples: int) -> int:
    """W·x ≈ U·Uᵀ·(W·x - m) + m, where m is the mean output and U its principal components.

    Each layer becomes two thinner ones, if that saves enough MACs. Returns the number of such
    layers.
    """
    layers = [layer for layer in find_layers(model.graph) if _is_large_pointwise(layer)]
    if not layers:
        return 0
    watched = {layer: _narrow_side(layer) for layer in layers}
    moments = {layer: Moments(nodes.dims(side)[1] or 0) for layer, side in watched.items()}
    names = dict.fromkeys(side.name or "" for side in watched.values())
    random = np.random.RandomState(0)
    for tensors in activations(model, names, feeds):
        for layer, side in watched.items():
            x = tensors[side.name or ""]
            places = x.swapaxes(0, 1).reshape(1, x.shape[1], -1)
            picked = random.permutation(places.shape[2])[: 4 * POSITIONS // samples]
            moments[layer].add(places[..., picked])
    edit = Editor(model)
    for layer, side in watched.items():
        if found := _directions(layer, moments.pop(layer), side is not layer.node.outputs[0]):
            _replace(edit, layer, *found)
    edit.finish()
    return edit.rewrites


def _is_large_pointwise(layer: WeightedLayer) -> bool:
    pointwise = layer.is_conv and layer.groups == 1 and nodes.kernel_size(layer.node) == (1, 1)
    plain = pointwise and nodes.window(layer.node, (1, 1)) == ([1, 1], [1, 1], [0] * 4)
    return plain and SMALLEST_SIDE <= min(layer.matrix().shape[1:]) <= LARGEST_SIDE


def _narrow_side(layer: WeightedLayer) -> ir.Value:
    _, outputs, inputs = layer.matrix().shape
    return layer.input if inputs < outputs else layer.node.outputs[0]


def _directions(
    layer: WeightedLayer, moments: Moments, of_input: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """The output's principal components as orthonormal columns, and its mean without the bias."""
    weight, mean = layer.matrix()[0], moments.sums[0] / moments.count
    if moments.count < POSITIONS_PER_CHANNEL * len(mean):
        return None
    variances, axes = np.linalg.eigh(moments.products[0] / moments.count - np.outer(mean, mean))
    if of_input:
        spread = weight @ (axes * np.sqrt(variances.clip(0))).astype(np.float32)
        variances, axes = np.linalg.eigh((spread.T @ spread).astype(np.float64))
    dropped = int((np.cumsum(variances) <= MOST_VARIANCE_LOST * variances.sum()).sum())
    rank = -(-max(1, len(variances) - dropped) // _CHANNEL_BLOCK) * _CHANNEL_BLOCK
    if rank * sum(weight.shape) > MOST_MACS_LEFT * weight.size:
        return None
    if of_input:
        return np.linalg.qr(spread @ axes[:, : -rank - 1 : -1])[0], weight @ mean
    return axes[:, : -rank - 1 : -1], mean - layer.bias()


def _replace(edit: Editor, layer: WeightedLayer, directions: np.ndarray, mean: np.ndarray) -> None:
    edit.anchor, inward = layer.node, directions.T.astype(np.float32) @ layer.matrix()[0]
    centring = -directions.T @ mean
    thin = edit("Conv", layer.input, inward[..., None, None], centring, kernel_shape=[1, 1])
    y = edit("Conv", thin, directions[..., None, None], layer.bias() + mean, kernel_shape=[1, 1])
    edit.replace({layer.node.outputs[0]: y})
