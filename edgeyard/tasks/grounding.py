"""The boxes and the mask of whatever a sentence refers to."""

import functools
import math
from typing import Any

import cv2
import numpy as np

from edgeyard.bundle import TOKENIZER, Tensors
from edgeyard.data import frames
from edgeyard.data.radar import radar_map
from edgeyard.errors import InputError, first_line
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import Files, Inputs
from edgeyard.tasks.boxes import HIGHLIGHT, MOST_BOXES, BoxTask, write
from edgeyard.tasks.outputs import OutputFolder

_LONGEST_WORD = 100


class Grounding(BoxTask):
    headline = "AP50"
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
                f"{path} is not a tokenizer.json ({first_line(error)}). Give one."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # a "[SEP]" in the prompt stays text
        self._tokens = functools.lru_cache(64)(self._tokenize)

    def _preprocess(self, inputs: Inputs) -> dict[str, np.ndarray]:
        prompt = inputs["prompt"]
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError("Expected prompt as a sentence, such as 'the red buoy'.")
        feeds = super()._preprocess(inputs) | self._tokens(prompt)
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

    def _answer(self, outputs: Tensors, shape: tuple[int, ...], least: float) -> dict[str, Any]:
        mask = self._lead(outputs, shape) > 0
        return {**self._boxes(outputs, shape, least), "mask": mask.view(np.uint8)}

    def _lead(self, outputs: Tensors, shape: tuple[int, ...]) -> np.ndarray:
        background, foreground = outputs["mask_logits"][0]
        return frames.to_frame(foreground - background, shape, self.spec.frame)

    def _boxes(self, outputs: Tensors, shape: tuple[int, ...], least: float) -> dict[str, Any]:
        """Only peaks are decoded."""
        heat = outputs["heatmap"][0, 0]
        peaks = (heat >= math.log(least / (1 - least))) & (heat == cv2.dilate(heat, None))
        rows, columns = np.nonzero(peaks)
        best = np.argsort(-heat[rows, columns], kind="stable")[:MOST_BOXES]
        rows, columns = rows[best], columns[best]
        centres = np.stack([columns, rows]) + outputs["offset"][0][:, rows, columns]
        halves = np.exp(outputs["log_size"][0][:, rows, columns].clip(max=10)) / 2
        corners = np.stack([centres - halves, centres + halves]).transpose(2, 0, 1)
        stride, scores = (
            self.spec.frame.size[1] / heat.shape[1],
            1 / (1 + np.exp(-heat[rows, columns])),
        )
        return self._on_frame(corners * stride, shape, scores=scores)

    def as_truth(self, outputs: Tensors, inputs: Inputs, weighed: bool) -> dict[str, Any]:
        truth = super().as_truth(outputs, inputs, weighed)
        if weighed:
            truth["lead"] = abs(self._lead(outputs, np.shape(inputs["image"])))
        return truth

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        folder.save_mask(name, answer["mask"])
        picture = inputs["image"].copy()
        inside = answer["mask"] > 0
        picture[inside] = picture[inside] // 2 + np.array(HIGHLIGHT, np.uint8) // 2
        write(picture, inputs["prompt"], (4, picture.shape[0] - 8))
        prompts = [inputs["prompt"]] * len(answer["scores"])
        self._save_boxes(folder, name, picture, answer, "prompt", prompts)

    def example(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        sample = super().example(size)
        sample["prompt"] = "the red buoy on the left"
        if self.spec.radar:
            height, width = sample["image"].shape[:2]
            low, high = (0, 0, 2, -5, 2), (width, height, 150, 5, 30)
            sample["radar"] = np.random.RandomState(0).uniform(low, high, (200, 5))
        return sample
