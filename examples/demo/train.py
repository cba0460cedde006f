"""Makes `weights.safetensors` by training on synthetic scenes."""

from pathlib import Path

import numpy as np
import torch
from net import Segmenter
from safetensors.torch import save_file
from torch.nn import functional

from edgeyard.data.scenes import Scene

STEPS, BATCH, SIZE = 1000, 8, (192, 256)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

torch.manual_seed(0)
scenes = [Scene(np.random.RandomState(seed), *SIZE) for seed in range(1000)]
frames = torch.from_numpy(np.array([scene.image.transpose(2, 0, 1) for scene in scenes], order="C"))
masks = torch.from_numpy(np.array([scene.mask for scene in scenes]))
model = Segmenter()
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS)
for batch in torch.randint(len(scenes), (STEPS, BATCH)):
    logits = functional.interpolate(
        model((frames[batch] / 255 - MEAN) / STD), SIZE, mode="bilinear"
    )
    optimizer.zero_grad()
    functional.cross_entropy(logits, masks[batch].long()).backward()
    optimizer.step()
    schedule.step()
save_file(model.state_dict(), Path(__file__).with_name("weights.safetensors"))
