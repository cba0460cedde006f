"""Running a checkpoint in PyTorch, on the same inputs as its bundle."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from edgeyard.errors import InputError
from edgeyard.models.catalog import card_of, create_model
from edgeyard.models.vocabulary import tokenizer_file
from edgeyard.tasks import frame_task
from edgeyard.tasks.base import Inputs


class Eager:
    """A checkpoint's model and task, run in PyTorch's eager mode."""

    def __init__(self, name: str, threads: int | None = None) -> None:
        self._model = create_model(name)
        card = card_of(self._model)
        if card.task is None or card.origin.untrained:
            raise InputError(f"{name} has no task or no weights. Export it, and score the bundle.")
        self.origin, self.description = card.origin, f"PyTorch {torch.__version__}"
        self.task = frame_task(card.task, lambda _: tokenizer_file(None, card.tokenizer))
        if threads:
            torch.set_num_threads(threads)

    def outputs(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """The model's raw outputs for one sample, under the task's names for them."""
        feeds = {name: torch.tensor(x) for name, x in self.task.source_inputs(inputs).items()}
        with torch.no_grad():
            results = pytree.tree_leaves(self._model(feeds.pop("image"), **feeds))
        return {name: y.numpy() for name, y in zip(self.task.output_names, results, strict=True)}
