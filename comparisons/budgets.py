"""What the default budget predicts for trained models, beside what they lose on unseen frames.

`python -m comparisons.budgets [MODEL...] [TARGET...]`. Under `python -m tests.without_vnni` it
shows a CPU that has only AVX2.
"""

import sys
import tempfile
from pathlib import Path

import edgeyard
from comparisons import camvid
from comparisons.common import header, row, shared_data
from edgeyard.tasks.samples import Samples
from edgeyard.verification.budget import Budget, describe_drop, signed
from edgeyard.verification.examiner import Examiner
from edgeyard.verification.splits import Part

ROUTES = [(target, "int8") for target in ("onnxruntime", "openvino", "tensorrt")]
ROUTES += [("tensorrt", "fp16"), ("oak", "fp16")]


def models(data):
    """For each: the model, its options, the frames to export with, and those to score on."""
    coco, streets = data / "coco", data / "camvid"
    detection = {"task": "detection", "classes": coco / "classes.txt", "min_score": 0.65}
    detection |= {"colour": "bgr", "fit": "stretch", "interpolation": "area"}
    segmentation = {"task": "segmentation", "classes": streets / "classes.txt"}
    return {
        "MobileNetV4": lambda: (
            "timm/mobilenetv4_conv_small.e2400_r224_in1k",
            {},
            data / "imagenet" / "calibrate",
            data / "imagenet" / "evaluate",
        ),
        "FastestDet": lambda: (
            data / "models" / "fastestdet.onnx",
            detection,
            coco / "calibrate",
            coco / "evaluate",
        ),
        "CamVid": lambda: (
            camvid.trained(streets),
            segmentation,
            streets / "val",
            streets / "test",
        ),
    }


def outputs_of(runner):
    return lambda inputs: runner.backend.infer(runner.prepare(inputs))


def report(name, routes, model, options, given, unseen, scratch):
    if "classes" in options:
        options = options | {"classes": options["classes"].read_text().splitlines()}
    with edgeyard.load(edgeyard.export(model, out=scratch / "fp32", **options).path) as exact:
        samples = Samples(unseen, exact.task)
        part = Part(samples, range(samples.count))
        examiner = Examiner(exact.task, part, outputs_of(exact), Budget(), scratch)
    for target, precision in routes:
        asked = {"target": target, "precision": precision, "data": given}
        manifest = edgeyard.export(model, out=scratch / "bundle", **asked, **options).manifest
        emulate = target in ("tensorrt", "oak")
        with edgeyard.load(scratch / "bundle", emulate=emulate) as runner:
            measured = examiner.examine(outputs_of(runner))
        expected = manifest.verification.accuracy
        predicted = (describe_drop(n, x, expected.intervals[n]) for n, x in expected.drops.items())
        scored = (
            f"{signed(score, each.drop)} ± {196 * each.standard_error:.2f}"
            for score, each in measured.labelled.items()
        )
        dla = "" if not manifest.dla else ", DLA too" * (manifest.dla.outcome == "holds")
        row(
            name,
            f"`{target}`, {precision.upper()}{dla}",
            f"{manifest.attempts[-1].reduced_share:.0%}",
            "; ".join(predicted).replace(" points", ""),
            "; ".join(scored),
            f"{expected.changed:.1%}, {measured.changed:.1%}",
        )


if __name__ == "__main__" and (photographs := shared_data("")):
    every, asked = models(photographs), set(sys.argv[1:])
    routes = [route for route in ROUTES if route[0] in asked] or ROUTES
    header("Model", "Target", "MACs reduced", "Predicted", "Measured", "Changed: at export, unseen")
    for name in [name for name in every if name in asked] or every:
        with tempfile.TemporaryDirectory() as folder:
            report(name, routes, *every[name](), Path(folder))
