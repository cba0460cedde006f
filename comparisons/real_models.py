"""Four trained models, the frames that export may see, and a score on frames that it never sees."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

import edgeyard
from comparisons import camvid
from comparisons.common import shared_data
from edgeyard.data.images import read_frame
from edgeyard.data.samples import Samples
from edgeyard.tasks import task_for
from edgeyard.tasks.metrics.boxes import BoxScorer

FACE_SIZE, FACE_SCORE = 320, 0.6


@dataclass
class RealModel:
    name: str
    source: object
    options: dict
    seen: Path
    unseen: Path
    # Neighbours in a video say little more than one of them does.
    step: int = 1

    def export(self, out, **options):
        return edgeyard.export(self.source, out=out, cache=False, **self.options, **options)

    def load_unseen(self, bundle):
        """Takes the FP32 bundle."""
        self.task = task_for(bundle)
        self.samples = list(Samples(self.unseen, self.task).read(truth=True))[:: self.step]
        self.feeds = [self.task.preprocess(sample.inputs) for sample in self.samples]

    def scores(self, infer):
        """In points, against the labels."""
        if self.task.spec.kind == "segmentation":
            return {"mIoU": 100 * self._mean_iou(infer)}
        scorer = self.task.scorer()
        for sample, feeds in zip(self.samples, self.feeds, strict=True):
            scorer.add(self.task.to_score(infer(feeds), sample.inputs), sample.truth)
        wanted = ("top-1", "AP50", "AP50-95")
        return {name: 100 * x for name, x in scorer.scores().items() if name in wanted}

    def _mean_iou(self, infer):
        count = len(self.task.spec.classes)
        table = np.zeros(256 * count)
        for sample, feeds in zip(self.samples, self.feeds, strict=True):
            mask = self.task.postprocess(infer(feeds), sample.inputs)["mask"]
            table += np.bincount(
                (sample.truth["mask"] * np.int32(count) + mask).ravel(), None, len(table)
            )
        table = table.reshape(256, count)[:count]
        return np.mean(table.diagonal() / (table.sum(0) + table.sum(1) - table.diagonal()))


class Faces(RealModel):
    """YuNet has no task and no labels here, so its own faces in FP32 are the truth."""

    def load_unseen(self, bundle):
        self.feeds, self._bundle = [*map(face_input, sorted(self.unseen.iterdir()))], bundle

    @cached_property
    def _truth(self):
        with edgeyard.load(self._bundle, emulate=True) as runner:
            return [faces(runner(**feeds), FACE_SCORE) for feeds in self.feeds]

    def scores(self, infer):
        scorer = BoxScorer("AP50", FACE_SCORE)
        for feeds, truth in zip(self.feeds, self._truth, strict=True):
            scorer.add(faces(infer(feeds), 0.2), truth)
        return {"AP50": 100 * scorer.scores()["AP50"]}


def face_input(path):
    frame = cv2.resize(read_frame(path), (FACE_SIZE, FACE_SIZE), interpolation=cv2.INTER_AREA)
    return {"input": np.ascontiguousarray(frame.transpose(2, 0, 1)[None, ::-1], np.float32)}


def faces(outputs, least):
    boxes, scores = [], []
    for stride in (8, 16, 32):
        cells = np.indices((FACE_SIZE // stride,) * 2)[::-1].reshape(2, -1).T
        offsets, log_sizes = np.split(outputs[f"bbox_{stride}"][0], 2, 1)
        sizes = np.exp(log_sizes.clip(max=8))
        boxes.append(np.hstack([cells + offsets - sizes / 2, sizes]) * stride)
        scores.append((outputs[f"cls_{stride}"] * outputs[f"obj_{stride}"]).ravel().clip(0) ** 0.5)
    boxes, scores = np.vstack(boxes), np.hstack(scores)
    kept = np.array(cv2.dnn.NMSBoxes(boxes, scores, least, 0.3, top_k=500), int)[:100]
    corners = np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]])
    return {"boxes": corners, "scores": scores[kept], "classes": np.zeros(len(kept), int)}


def real_models(scratch):
    """None where the photographs are missing."""
    if (data := shared_data("")) is None:
        return None
    (arrays := scratch / "faces").mkdir()
    for path in (data / "coco/calibrate/images").iterdir():
        np.savez(arrays / f"{path.stem}.npz", **face_input(path))

    def names(folder):
        return (data / folder / "classes.txt").read_text().splitlines()

    detector = {"task": "detection", "classes": names("coco"), "colour": "bgr", "min_score": 0.65}
    return [
        RealModel(
            "FastestDet",
            data / "models/fastestdet.onnx",
            detector | {"fit": "stretch", "interpolation": "area"},
            data / "coco/calibrate",
            data / "coco/evaluate",
        ),
        Faces(
            "YuNet",
            data / "models/yunet.onnx",
            {"inputs": {"input": (1, 3, FACE_SIZE, FACE_SIZE)}},
            arrays,
            data / "coco/evaluate/images",
        ),
        RealModel(
            "MobileNetV4",
            "timm/mobilenetv4_conv_small.e2400_r224_in1k",
            {},
            data / "imagenet/calibrate",
            data / "imagenet/evaluate",
        ),
        RealModel(
            "CamVid segmenter",
            camvid.trained(data / "camvid"),
            {"task": "segmentation", "classes": names("camvid")},
            data / "camvid/val",
            data / "camvid/test",
            step=3,
        ),
    ]
