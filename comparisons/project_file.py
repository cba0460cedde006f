"""Four bundles from one project file, beside four commands: python -m comparisons.project_file.

Name cases to run only those. No cache is used, and each pair of graphs must be byte-identical.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

from comparisons.common import command, header, row, shared_data, shown

TARGETS = {name: {"target": name} for name in ("onnxruntime", "openvino", "tensorrt", "oak")}
MIXED = {
    "laptop": {"target": "openvino"},
    "orin": {"target": "tensorrt"},
    "orin-int8": {"target": "tensorrt", "precision": "int8", "max_drop": "none"},
    "camera": {"target": "oak"},
}


def cases(data):
    """The settings at the top of each project file, and its bundles."""
    classifier = {"model": "timm/mobilenetv4_conv_small.e2400_r224_in1k"}
    detector = {
        "model": data / "models/fastestdet.onnx",
        "task": "detection",
        "classes": data / "coco/classes.txt",
        "colour": "bgr",
        "min_score": 0.65,
        "fit": "stretch",
        "interpolation": "area",
    }
    return {
        "MobileNetV4": (classifier, TARGETS),
        "MobileNetV4+data": (classifier | {"data": data / "imagenet/calibrate"}, MIXED),
        "FastestDet.onnx": (detector, TARGETS),
        "FastestDet.onnx+data": (detector | {"data": data / "coco/calibrate"}, MIXED),
    }


def compare(name, common, bundles, scratch):
    apart = []
    for bundle, own in bundles.items():
        options = common | own
        words = [f"--{key.replace('_', '-')}={x}" for key, x in options.items() if key != "model"]
        out = scratch / "apart" / bundle
        apart.append(command("export", common["model"], *words, "--no-cache", "-o", out))
    project = {key: str(value) for key, value in common.items()} | {"bundles": bundles}
    (file := scratch / "edgeyard.yaml").write_text(yaml.safe_dump(project))
    together = command("export", "--config", file, "--no-cache", "-o", scratch / "together")
    for bundle in bundles:
        one, other = (scratch / way / bundle / "model.onnx" for way in ("apart", "together"))
        assert one.read_bytes() == other.read_bytes(), f"{bundle} differs"
    seconds, gigabytes = np.transpose(apart)
    commands = seconds.sum(), gigabytes.max()
    row(
        name,
        ", ".join(bundles),
        shown(commands),
        shown(together),
        f"{together[0] / commands[0]:.0%}",
    )


def main():
    if (data := shared_data("")) is None:
        return
    header("Model", "Bundles", "Four commands", "One project file", "Share of the time")
    for name, case in cases(data).items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as scratch:
                compare(name, *case, Path(scratch))


if __name__ == "__main__":
    main()
