"""One class for a frame."""

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.base import FrameTask, Inputs
from edgeyard.tasks.outputs import OutputFolder


class Classification(FrameTask):
    def finish(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        return {"logits": outputs["logits"][0]}

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        logits = answer["logits"]
        if not self.spec.classes:  # a model without its head gives features
            folder.save_arrays(name, answer)
            return
        best = int(logits.argmax())
        probability = round(1 / float(np.exp(logits - logits[best]).sum()), 4)
        row = (name, best, self.spec.classes[best], probability)
        folder.add_rows(("frame", "label", "class", "probability"), [row])
