"""One class for a frame."""

from typing import Any

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.base import FrameTask, Inputs
from edgeyard.tasks.metrics.base import Scorer
from edgeyard.tasks.metrics.classes import ClassScorer
from edgeyard.tasks.metrics.tensors import TensorScorer
from edgeyard.tasks.outputs import OutputFolder


class Classification(FrameTask):
    def finish(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        scores = outputs["logits"][0]
        if len(scores) == 1 and len(self.spec.classes) == 2:  # it is the second class's score
            scores = np.concatenate([1 - scores if self.spec.sigmoid else 0 * scores, scores])
        return {"logits": scores}

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        logits = answer["logits"]
        if not self.spec.classes:  # a model without its head gives features
            folder.save_arrays(name, answer)
            return
        best = int(logits.argmax())
        probability = round(float(_probabilities(logits)[best]), 4)
        row = (name, best, self.spec.classes[best], probability)
        folder.add_rows(("frame", "label", "class", "probability"), [row])

    def scorer(self, danger_zone: np.ndarray | None = None) -> Scorer:
        return ClassScorer() if self.spec.classes else TensorScorer()

    def as_truth(self, outputs: Tensors, inputs: Inputs, weighed: bool) -> dict[str, Any]:
        if not self.spec.classes:
            return self.finish(outputs, inputs)
        logits = self.finish(outputs, inputs)["logits"]
        odds = _probabilities(logits) if weighed else None
        return {"label": int(logits.argmax()), "probabilities": odds}


def _probabilities(logits: np.ndarray) -> np.ndarray:
    if logits.min() >= 0 and abs(logits.sum() - 1) < 0.02:  # the model ends in its own softmax
        return logits
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()
