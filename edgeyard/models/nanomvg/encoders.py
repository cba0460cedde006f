"""The radar's and the prompt's encoders."""

import itertools
from collections.abc import Sequence

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from edgeyard.errors import InputError
from edgeyard.models.nanomvg.layers import depthwise, separable

_TEXT_ENCODERS = {"mobilebert": "MobileBert", "bert": "Bert"}
_PRETRAINED = {"mobilebert": "google/mobilebert-uncased", "bert": "google-bert/bert-base-uncased"}
_RADAR_STEM = 8
# Typical range (m), velocity (m/s) and power (dB), to bring the three near 1.
_RADAR_UNITS = (50.0, 5.0, 20.0)


class RadarStage(nn.Module):
    """A strided separable convolution, then a residual depthwise one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = separable(inputs, outputs, stride=2)
        self.refine = depthwise(outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return x + self.refine(x).relu()


class RadarEncoder(nn.Module):
    """Takes a map of range, velocity and power. Gives four stages, from stride 4."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("units", torch.tensor(_RADAR_UNITS)[:, None, None], persistent=False)
        self.stem = separable(3, _RADAR_STEM, stride=2)
        pairs = itertools.pairwise([_RADAR_STEM, *widths])
        self.stages = nn.ModuleList(RadarStage(inputs, outputs) for inputs, outputs in pairs)

    def forward(self, radar: Tensor) -> list[Tensor]:
        stages = [self.stem(radar / self.units)]
        for stage in self.stages:
            stages.append(stage(stages[-1]))
        return stages[1:]


class TextEncoder(nn.Module):
    """Takes token ids. Gives features (N, tokens, channels), with a position encoding added."""

    def __init__(self, kind: str, layers: int | None) -> None:
        super().__init__()
        if kind not in _TEXT_ENCODERS:
            raise InputError(f"text_encoder is one of {', '.join(_TEXT_ENCODERS)}, not '{kind}'.")
        depth = {} if layers is None else {"num_hidden_layers": layers}
        config = getattr(transformers, f"{_TEXT_ENCODERS[kind]}Config")(**depth)
        network = getattr(transformers, f"{_TEXT_ENCODERS[kind]}Model")
        self.encoder = network(config, add_pooling_layer=False)
        self.channels = config.hidden_size

    def load_pretrained(self) -> None:
        """Load the hub's weights. A shortened encoder takes the first layers."""
        name = _PRETRAINED[self.encoder.config.model_type]
        published = type(self.encoder).from_pretrained(name).state_dict()
        self.encoder.load_state_dict({key: published[key] for key in self.encoder.state_dict()})

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # MobileBERT embeds each token with its neighbours, so the padding's ids must not vary.
        features = self.encoder(input_ids * attention_mask, attention_mask).last_hidden_state
        # MobileBERT has no LayerNorm, and the fusion has no softmax to bound its features.
        features = functional.layer_norm(features, [self.channels])
        rates = 10_000 ** -torch.linspace(0, 1, self.channels // 2, device=features.device)
        angles = torch.arange(features.shape[1], device=features.device)[:, None] * rates
        return features + torch.cat([angles.sin(), angles.cos()], 1)
