"""Telling whether a model still holds the weights that it was created with."""

import zlib

import torch
from torch import nn

from edgeyard.models.module_tree import buffers, parameters

WeightSamples = tuple[tuple[float, ...], ...]
_SAMPLED = 32


def checksums(model: nn.Module) -> list[int]:
    """A checksum of each saved tensor, independent of its device, layout and float type."""
    tensors = _readable([*parameters(model), *buffers(model, saved_only=True)])
    plain = (x.to("cpu", torch.float32 if x.is_floating_point() else None) for x in tensors)
    return [zlib.crc32(x.contiguous().numpy().reshape(-1).data) for x in plain]


def sample_weights(model: nn.Module) -> WeightSamples:
    """A few evenly spaced values of each weight matrix. Biases and statistics are left out."""
    tensors = _readable(parameters(model))
    flat = (x.flatten() for x in [x for x in tensors if x.ndim > 1] or tensors)
    return tuple(tuple(x[:: len(x) // _SAMPLED + 1].float().tolist()) for x in flat)


def still_holds(model: nn.Module, samples: WeightSamples) -> bool:
    """Whether the model's weights are those sampled, at most rounded to FP16 or BF16."""
    now = sample_weights(model) if samples else ()
    if not samples or list(map(len, now)) != list(map(len, samples)):
        return False
    return all(
        any(
            torch.tensor(old).to(dtype).float().equal(torch.tensor(new))
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
        )
        for old, new in zip(samples, now, strict=True)
    )


def _readable(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    filled = (x for x in tensors if not (nn.parameter.is_lazy(x) or x.is_meta or x.is_quantized))
    return [x.detach().to_dense() for x in filled]
