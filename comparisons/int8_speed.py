"""The speed of INT8 on OpenVINO, beside NNCF's default. Give models' names to time only those.

Both calibrate on the same frames, and edgeyard exports under its default budget. Only the graphs
are timed: ours takes the uint8 frame, and NNCF's is handed floats that are already normalised.
For a CPU without VNNI, run it under `python -m tests.without_vnni`.
"""

import sys
import tempfile
from functools import partial

import numpy as np
import onnx
import onnxslim
import torch

import edgeyard
from comparisons import camvid, peers
from comparisons.common import header, interleaved, plain_export, ratio, row, shared_data
from edgeyard import storage
from edgeyard.data.samples import Samples
from edgeyard.targets.openvino.backend import import_openvino, kernels_saturate
from edgeyard.tasks import task_for

CLASSIFIERS = {
    "mobilenetv4": "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
}
THREADS, SECONDS, FRAMES = (1, 2), 6, 5


def settings_for(name):
    """The model, its calibration frames and its other export options, if the data is here."""
    if not (data := shared_data("imagenet" if name in CLASSIFIERS else "camvid")):
        return None
    if name in CLASSIFIERS:
        return CLASSIFIERS[name], data / "calibrate", {}
    classes = (data / "classes.txt").read_text().split()
    return camvid.trained(data), data / "val", {"task": "segmentation", "classes": classes}


def by_nncf(model, manifest, images):
    """NNCF's graph, which is kept between runs."""
    stem = storage.short_hash(manifest.model.name, manifest.model.weights_sha256, len(images))
    path = storage.cache_dir("comparisons") / f"{stem}.xml"
    if not path.exists():
        graph = (
            plain_export(edgeyard.create_model(model), torch.from_numpy(images[0]))
            if isinstance(model, str)
            else onnx.load(model)
        )
        quantised = peers.by_nncf(onnxslim.slim(graph), [[image] for image in images])
        import_openvino().save_model(quantised, path, False)
    return path


def compare(name, model, data, options, scratch):
    bundle = edgeyard.export(
        model, out=scratch, target="openvino", precision="int8", data=data, **options
    )
    task = task_for(bundle)
    samples = [inputs for _, inputs in Samples(data, task)]
    images = [task.source_inputs(inputs)["image"] for inputs in samples]
    theirs = by_nncf(model, bundle.manifest, images)
    cells = []
    for threads in THREADS:
        with edgeyard.load(bundle, threads) as runner:
            routes = {
                "edgeyard": partial(runner.backend.infer, runner.preprocess(samples[0])),
                "NNCF": partial(peers.on_openvino(theirs, "f32", threads), images[0].copy()),
            }
            times = interleaved(routes, SECONDS, FRAMES)
        cells += [*(np.median(times[route]) for route in routes), ratio(times, "NNCF")]
    kind = "no VNNI" if kernels_saturate() else "VNNI"
    row(name, kind, len(bundle.manifest.kept_layers), *(f"{cell:.2f}" for cell in cells))


if __name__ == "__main__":
    columns = [f"{what}, {n} thr." for n in THREADS for what in ("ms", "NNCF's", "NNCF ÷ ours")]
    header("Model", "CPU", "Layers kept", *columns)
    for name in sys.argv[1:] or [*CLASSIFIERS, "camvid"]:
        if found := settings_for(name):
            with tempfile.TemporaryDirectory() as scratch:
                compare(name, *found, scratch)
