"""The boxes and the mask of whatever a sentence refers to."""

import functools
import math
from typing import Any

import cv2
import numpy as np

from edgeyard.bundle import TOKENIZER, Tensors
from edgeyard.errors import InputError, gist
from edgeyard.manifest import TaskSpec
from edgeyard.tasks import frames
from edgeyard.tasks.base import Files, FrameTask, Inputs
from edgeyard.tasks.outputs import OutputFolder
from edgeyard.tasks.radar import radar_map

MOST_BOXES = 100
_LONGEST_WORD = 100
_HIGHLIGHT = (255, 64, 64)


class Grounding(FrameTask):
    output_names = ("heatmap", "log_size", "offset", "mask_logits")
    static_inputs = ("input_ids", "attention_mask")

    def __init__(self, spec: TaskSpec, files: Files) -> None:
        from tokenizers import Tokenizer

        super().__init__(spec, files)
        self.require_whole_frame()
        self.input_names = ("image", "radar", "prompt") if spec.radar else ("image", "prompt")
        path = files(TOKENIZER)
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # it raises no narrower kind
            raise InputError(
                f"{path} is not a tokenizer.json ({gist(error)}). Give one."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # a "[SEP]" in the prompt stays text
        self._tokens = functools.lru_cache(64)(self._tokenize)

    def _prepare(self, inputs: Inputs) -> dict[str, np.ndarray]:
        prompt = inputs["prompt"]
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError("Expected prompt as a sentence, such as 'the red buoy'.")
        feeds = super()._prepare(inputs) | self._tokens(prompt)
        if self.spec.radar:
            shape = np.shape(inputs["image"])
            feeds["radar"] = radar_map(inputs["radar"], shape, self.spec.frame)[None]
        return feeds

    def _tokenize(self, prompt: str) -> dict[str, np.ndarray]:
        most = self.spec.tokens
        text = prompt.encode(errors="replace").decode()
        ids = self._tokenizer.encode(text).ids if len(text) <= most * _LONGEST_WORD else None
        if ids is None or len(ids) > most:
            count = f"{len(ids)} tokens" if ids else f"{len(text)} characters"
            raise InputError(
                f"The prompt is {count}, and the model takes {most} tokens. Shorten it."
            )
        padding = [0] * (most - len(ids))
        return {
            "input_ids": np.array([ids + padding], np.int64),
            "attention_mask": np.array([[1] * len(ids) + padding], np.int64),
        }

    def finish(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        shape = np.shape(inputs["image"])
        background, foreground = outputs["mask_logits"][0]
        mask = frames.to_frame(foreground - background, shape, self.spec.frame) > 0
        return {**self._boxes(outputs, shape), "mask": mask.view(np.uint8)}

    def _boxes(self, outputs: Tensors, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Left, top, right and bottom in the frame's pixels, best first. Only peaks are decoded."""
        heat, least = outputs["heatmap"][0, 0], self.spec.min_score
        peaks = (heat >= math.log(least / (1 - least))) & (heat == cv2.dilate(heat, None))
        rows, columns = np.nonzero(peaks)
        best = np.argsort(-heat[rows, columns], kind="stable")[:MOST_BOXES]
        rows, columns = rows[best], columns[best]
        centres = np.stack([columns, rows]) + outputs["offset"][0][:, rows, columns]
        halves = np.exp(outputs["log_size"][0][:, rows, columns].clip(max=10)) / 2
        corners = np.stack([centres - halves, centres + halves]).transpose(2, 0, 1)
        place, stride = (
            frames.placement(shape, self.spec.frame),
            self.spec.frame.size[1] / heat.shape[1],
        )
        within = (corners * stride - (place.left, place.top)) / (place.width, place.height)
        boxes = (within.clip(0, 1) * shape[1::-1]).reshape(-1, 4).astype(np.float32)
        visible = (boxes[:, 2:] > boxes[:, :2]).all(1)  # not wholly in a letterbox's bars
        return {"boxes": boxes[visible], "scores": 1 / (1 + np.exp(-heat[rows, columns][visible]))}

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        folder.save_mask(name, answer["mask"])
        picture = inputs["image"].copy()
        inside = answer["mask"] > 0
        picture[inside] = picture[inside] // 2 + np.array(_HIGHLIGHT, np.uint8) // 2
        scale = max(0.4, picture.shape[0] / 1200)
        columns = ("frame", "prompt", "score", "left", "top", "right", "bottom")
        rows = []
        for box, score in zip(answer["boxes"].tolist(), answer["scores"].tolist(), strict=True):
            left, top, right, bottom = map(round, box)
            cv2.rectangle(picture, (left, top), (right, bottom), _HIGHLIGHT, 2)
            _write(picture, f"{score:.2f}", (left, max(12, top - 4)), scale)
            rows.append((name, inputs["prompt"], round(score, 4), *(round(x, 1) for x in box)))
        _write(picture, inputs["prompt"], (4, picture.shape[0] - 8), scale)
        folder.save_overlay(name, picture)
        folder.add_rows(columns, rows)

    def example(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        sample = super().example(size)
        sample["prompt"] = "the red buoy on the left"
        if self.spec.radar:
            height, width = sample["image"].shape[:2]
            low, high = (0, 0, 2, -5, 2), (width, height, 150, 5, 30)
            sample["radar"] = np.random.RandomState(0).uniform(low, high, (200, 5))
        return sample


def _write(picture: np.ndarray, text: str, corner: tuple[int, int], scale: float) -> None:
    font = cv2.FONT_HERSHEY_SIMPLEX
    (width, height), below = cv2.getTextSize(text, font, scale, 1)
    far = (corner[0] + width, corner[1] + below)
    cv2.rectangle(picture, (corner[0], corner[1] - height), far, (0, 0, 0), cv2.FILLED)
    cv2.putText(picture, text, corner, font, scale, (255, 255, 255), 1, cv2.LINE_AA)
