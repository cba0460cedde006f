"""INT8 on pretrained classifiers, beside onnxruntime's and NNCF's quantisers.

Every route calibrates on the photographs in `calibrate`, and is scored on those in `evaluate`.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxslim
import torch
from PIL import Image

import edgeyard
from comparisons import peers
from comparisons.common import (
    command,
    header,
    on_onnxruntime,
    plain_export,
    row,
    shared_data,
    shown,
)
from edgeyard.data.samples import Samples
from edgeyard.tasks import task_for
from edgeyard.tasks.metrics.agreement import error

MODELS = ("timm/mobilenetv4_conv_small.e2400_r224_in1k", "timm/resnet18.a1_in1k")
OURS = {
    "by TensorRT's rules, every convolution in INT8": ("tensorrt", "--max-drop", "none"),
    "by TensorRT's rules, --float-share 10%": ("tensorrt", "--max-drop=none", "--float-share=10%"),
    "by TensorRT's rules, default budget": ("tensorrt",),
    "for OpenVINO, default budget": ("openvino",),
    "for onnxruntime, default budget": ("onnxruntime",),
}


def export(name, out, *options):
    return shown(command("export", name, "-o", out, "--no-cache", *options))


def compare(name, data, scratch):
    cost = export(name, scratch / "fp32", "--target", "tensorrt", "--precision", "fp32")
    task = task_for(edgeyard.Bundle.open(scratch / "fp32"))
    frames = list(Samples(data / "evaluate", task).read(truth=True))
    labels = np.array([frame.truth["label"] for frame in frames])
    images = [task.source_inputs(frame.inputs)["image"] for frame in frames]
    calibration = [[task.source_inputs(x)["image"]] for _, x in Samples(data / "calibrate", task)]
    graph = onnxslim.slim(plain_export(edgeyard.create_model(name), torch.from_numpy(images[0])))
    exact = np.vstack([*map(on_onnxruntime(graph, 2), images)])

    def report(route, logits, *notes):
        answers = logits.argmax(1)
        shares = (f"{np.mean(answers == other):.1%}" for other in (labels, exact.argmax(1)))
        row(
            name.partition("/")[2].partition(".")[0],
            route,
            *shares,
            f"{error(logits, exact):.3f}",
            *notes,
        )

    report("FP32", exact, cost, "")
    for route, options in peers.ONNXRUNTIME_INT8.items():
        network = on_onnxruntime(peers.by_onnxruntime(graph, calibration, **options), 2)
        report(f"onnxruntime, {route}", np.vstack([*map(network, images)]), "", "")
    network = peers.on_openvino(peers.by_nncf(graph, calibration), "f32", 2)
    report("NNCF for OpenVINO, default", np.vstack([network(x)[0].copy() for x in images]), "", "")
    for route, (target, *options) in OURS.items():
        options += ["--target", target, "--precision", "int8", "--data", data / "calibrate"]
        cost = export(name, scratch / "int8", *options)
        with edgeyard.load(scratch / "int8", emulate=target == "tensorrt") as runner:
            logits = np.array([runner(**frame.inputs)["logits"] for frame in frames])
            manifest = runner.manifest
        built = "".join(note.partition("; ")[2] for note in manifest.verification.compiled)
        share = f"{manifest.attempts[-1].reduced_share:.1%} of MACs"
        report(f"edgeyard, {route}", logits, cost, "; ".join(filter(None, [share, built])))


def many_frames(name, data, scratch, count=2000):
    (folder := scratch / "many").mkdir()
    photographs = sorted((data / "calibrate").glob("*.jpg"))
    for number in range(count):  # each turned a little, so that no two are the same
        with Image.open(photographs[number % len(photographs)]) as photograph:
            photograph.rotate(number // len(photographs)).save(folder / f"{number}.jpg")
    options = ("--target", "tensorrt", "--precision", "int8", "--data", folder)
    print(f"\n{name} on {count} frames: {export(name, scratch / 'int8', *options)}")


if __name__ == "__main__" and (photographs := shared_data("imagenet")):
    header("Model", "Route", "Top-1", "Same as FP32", "Error of logits", "Export", "In INT8")
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            compare(name, photographs, Path(scratch))
        many_frames(MODELS[0], photographs, Path(scratch))
