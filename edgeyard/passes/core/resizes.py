"""Recognising Resize nodes that upsample, and applying the same Resize to other tensors."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import attribute, constant, dims, op_type, operand, optional


@dataclass(frozen=True)
class Upsampling:
    """A Resize that increases the spatial size, and keeps the batch and the channels."""

    node: ir.Node
    small: ir.Value
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def producing(cls, value: ir.Value) -> "Upsampling | None":
        """The upsampling whose output is `value`, if there is one."""
        node = value.producer()
        if node is None or op_type(node) != "Resize" or "axes" in node.attributes:
            return None
        if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            return None
        if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
        small = operand(node, 0)
        before, after = (tuple(size or 0 for size in dims(x)[2:]) for x in (small, value))
        if not 0 < np.prod(before) < np.prod(after) or dims(small)[:2] != dims(value)[:2]:
            return None
        if constant(optional(node, 3) or optional(node, 2)) is None:
            return None
        return cls(node, small, before, after)

    @property
    def is_nearest(self) -> bool:
        """Whether it uses nearest-neighbour interpolation."""
        return attribute(self.node, "mode", "nearest") == "nearest"

    @property
    def repeats(self) -> int | None:
        """The integer factor, if it repeats each pixel equally often along every axis."""
        factor = self.after[0] // self.before[0]
        if not self.is_nearest or self.after != tuple(size * factor for size in self.before):
            return None
        if self._scales() not in (None, (factor,) * len(self.before)):
            return None
        origin = attribute(self.node, "coordinate_transformation_mode", "half_pixel")
        rounding = attribute(self.node, "nearest_mode", "round_prefer_floor")
        centred = origin.endswith("half_pixel") and rounding.startswith("round")
        return factor if centred or (origin, rounding) == ("asymmetric", "floor") else None

    def same_as(self, other: "Upsampling") -> bool:
        """Whether both have the same sizes, scales and attributes."""
        return self._settings() == other._settings()

    def apply(self, edit: Editor, small: ir.Value) -> ir.Value:
        """Draft the same upsampling of another tensor of the same spatial size."""
        if self._scales() is not None:
            return edit("Resize", small, None, self.node.inputs[2], **self.node.attributes)
        sizes = [*dims(small)[:2], *self.after]
        return edit("Resize", small, None, None, sizes, **self.node.attributes)

    def _scales(self) -> tuple[float, ...] | None:
        scales = None if optional(self.node, 3) else constant(optional(self.node, 2))
        return None if scales is None else tuple(scales[2:].tolist())

    def _settings(self) -> object:
        named = {name: found.value for name, found in self.node.attributes.items()}
        return self.before, self.after, self._scales(), named
