"""The prompt: a sentence that says which objects a grounding model should find."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from edgeyard.data.auxiliary import AuxiliaryInput
from edgeyard.data.images import FrameReader
from edgeyard.data.options import DataOptions
from edgeyard.errors import InputError
from edgeyard.manifest import FrameSpec

# Mirroring the frame would make a sentence with these words false.
_SIDED = re.compile(r"left|right|port|starboard|clock", re.IGNORECASE)


class Prompt(AuxiliaryInput):
    """One sentence for all frames. The task tokenises it, since the bundle holds the tokenizer."""

    name = option = "prompt"
    missing = "This model needs a sentence. Give one, as in --prompt 'the red buoy'."
    static_inputs = ("input_ids", "attention_mask")
    needs_whole_frame = True

    def reader(self, source: str, options: DataOptions, names: Iterable[str] | None) -> FrameReader:
        return lambda name, shape: source

    def feeds(self, value: Any, shape: tuple[int, ...], frame: FrameSpec) -> dict[str, np.ndarray]:
        if not isinstance(value, str) or not value.strip():
            raise InputError("Expected prompt as a sentence, such as 'the red buoy'.")
        return {}

    def example(self, height: int, width: int) -> str:
        return "the red buoy on the left"

    def can_mirror(self, value: str) -> bool:
        return not _SIDED.search(value)
