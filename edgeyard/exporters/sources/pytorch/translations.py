"""ONNX forms of the operators that PyTorch's exporter writes wrongly, slowly or not at all."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_avg_pool2d


def _adaptive_pool(x: Any, size: Sequence[int]) -> Any:
    """PyTorch would write uneven windows as dozens of gathers. They are a matrix for each axis."""
    rank, axes = len(x.shape), len(size)
    sides = list(x.shape)[-axes:]
    if rank == axes + 2 and set(size) == {1}:
        return op.GlobalAveragePool(x)
    if rank == axes + 2 and all(old % new == 0 for old, new in zip(sides, size, strict=True)):
        kernel = [old // new for old, new in zip(sides, size, strict=True)]
        return op.AveragePool(x, kernel_shape=kernel, strides=kernel)
    rotation = [*range(rank - axes), rank - 1, *range(rank - axes, rank - 1)]
    for old, new in zip(sides[::-1], size[::-1], strict=True):
        pixels, cells = np.ogrid[:old, :new]
        inside = (pixels >= cells * old // new) & (pixels < -(-(cells + 1) * old // new))
        means = ir.tensor((inside / inside.sum(0)).astype(np.float32))
        x = op.Transpose(op.MatMul(x, op.Constant(value=means)), perm=rotation)
    return x


def _conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    """PyTorch would replace a missing bias with zeros of the wrong shape."""
    strides, pads, dilations = (np.broadcast_to(n, 3).tolist() for n in (stride, padding, dilation))
    settings = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    if len(x.shape) == 5:
        return op.Conv(x, weight, bias, **settings)
    return op.Squeeze(op.Conv(op.Unsqueeze(x, [0]), weight, bias, **settings), [0])


def _avg_pool2d(
    x: Any,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """PyTorch would ignore the divisor."""
    whole_windows = count_include_pad or bool(divisor_override)
    y = aten_avg_pool2d(x, kernel_size, stride, padding, ceil_mode, whole_windows)
    if not divisor_override:
        return y
    return op.Mul(y, float(np.broadcast_to(kernel_size, 2).prod() / divisor_override))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.adaptive_avg_pool2d.default: _adaptive_pool,
    torch.ops.aten.adaptive_avg_pool3d.default: _adaptive_pool,
    torch.ops.aten.avg_pool2d.default: _avg_pool2d,
    torch.ops.aten.conv3d.default: _conv3d,
}
