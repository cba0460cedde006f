"""Do bundles give PyTorch's answers on real photographs?"""

import csv
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import edgeyard
from comparisons.common import header, row, shared_data
from edgeyard.data import images
from tests import support

CLASSIFIER = "mobilenetv4_conv_small.e2400_r224_in1k"


def answers(model, out, target, samples, key, **options):
    """Each sample's answer: executed on a CPU target, and emulated for a device."""
    bundle = edgeyard.export(model, out=out / target, target=target, **options)
    emulate = target not in support.CPU_TARGETS
    with edgeyard.load(bundle, emulate=emulate) as runner:
        return np.array(
            [runner(**sample)[key] for sample in samples]
        ), f"{target}{', emulated' * emulate}"


def masks(data, out):
    pairs = [
        (images.read_frame(path), images.read_mask(data / "imus" / f"{path.stem}.png"))
        for path in sorted((data / "images").iterdir())
    ]
    model = support.centre_classes(
        support.with_recipe_weights(edgeyard.create_model("ewasr_resnet18_imu")), pairs
    )
    expected = np.array([support.torch_mask(model, *pair) for pair in pairs])
    shares = ", ".join(f"{share:.0%}" for share in np.bincount(expected.ravel()) / expected.size)
    header(f"eWaSR, classes covering {shares}", "Pixels equal to PyTorch's", "In the worst frame")
    for target in support.TARGETS:
        samples = [{"image": frame, "imu": horizon} for frame, horizon in pairs]
        found, label = answers(model, out, target, samples, "mask", data=data)
        equal = (found == expected).mean((1, 2))
        row(label, f"{equal.mean():.4%}", f"{equal.min():.4%}")


def top_1(data, out):
    rows = list(csv.DictReader((data / "labels.csv").read_text().splitlines()))
    labels, paths = np.array([int(r["label"]) for r in rows]), [data / r["file"] for r in rows]
    model = timm.create_model(CLASSIFIER, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = np.array(
            [model(transform(Image.open(p).convert("RGB"))[None]).argmax() for p in paths]
        )
    header(CLASSIFIER, "Top-1", "Same answer as PyTorch")
    row("PyTorch", f"{(expected == labels).mean():.2%}", "")
    for target in support.TARGETS:
        samples = ({"image": images.read_frame(path)} for path in paths)
        logits, label = answers(f"timm/{CLASSIFIER}", out, target, samples, "logits", data=data)
        found = logits.argmax(1)
        row(label, f"{(found == labels).mean():.2%}", f"{(found == expected).mean():.2%}")


if __name__ == "__main__":
    for name, measure in (("maritime", masks), ("imagenet/evaluate", top_1)):
        if data := shared_data(name):
            with tempfile.TemporaryDirectory() as scratch:
                measure(data, Path(scratch))
