"""Frame in to mask out in FP32, beside the same network exported the usual way.

The peer is `torch.onnx.export`, then onnxsim or onnxslim, whichever is faster, on the same runtime
with the same threads, and with OpenCV before and after. Reduced precision is not compared.
"""

import functools
import tempfile

import cv2
import numpy as np
import onnxsim
import onnxslim
import torch

import edgeyard
from comparisons.common import RUNTIMES, header, interleaved, plain_export, ratio, row
from comparisons.models import weighted
from edgeyard.tasks import task_for
from tests.support import MEAN, STD, scene

MODELS = ("ewasr_resnet18_imu", "wasr_resnet18_imu", "nanomvg_s")


def by_hand(network, frame, others):
    image = cv2.dnn.blobFromImage(frame, 1 / 255, mean=tuple(255 * MEAN))
    image /= STD.astype(np.float32)[:, None, None]
    logits = network(image, *others)[0].transpose(1, 2, 0)
    return cv2.reduceArgMax(cv2.resize(logits, frame.shape[1::-1]).reshape(-1, logits.shape[2]), 1)


class MaskFirst(torch.nn.Module):
    """Puts NanoMVG's mask where `by_hand` looks for it. The peer is spared decoding the boxes."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return tuple(self.model(*inputs))[::-1]


def race(name):
    model, peers = weighted(name), None
    for target, load in RUNTIMES.items():
        with tempfile.TemporaryDirectory() as out:
            bundle = edgeyard.export(model, out=out, target=target)
            task = task_for(bundle)
            inputs = task.example() | {"image": scene(*task.spec.frame.size)[0]}
            image, *others = task.source_inputs(inputs).values()
            if peers is None:
                network = MaskFirst(model) if task.spec.tokens else model
                exported = plain_export(network, *map(torch.from_numpy, (image, *others)))
                peers = {
                    "onnxsim": onnxsim.simplify(exported)[0],
                    "onnxslim": onnxslim.slim(exported),
                }
            for threads in (1, 2):
                routes = {
                    peer: functools.partial(by_hand, load(graph, threads), inputs["image"], others)
                    for peer, graph in peers.items()
                }
                with edgeyard.load(bundle, threads) as runner:
                    samples = interleaved(
                        routes | {"edgeyard": functools.partial(runner, **inputs)}, 8
                    )
                best = min(peers, key=lambda peer: ratio(samples, peer))
                times = (f"{np.median(samples[route]):.1f}" for route in (best, "edgeyard"))
                row(f"`{name}`", target, threads, *times, f"{ratio(samples, best):.2f}")


if __name__ == "__main__":
    header("Model", "Runtime", "Threads", "Peer ms", "edgeyard ms", "Peer ÷ edgeyard")
    for name in MODELS:
        race(name)
