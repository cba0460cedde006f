"""Applying a user's options to a model's task."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from edgeyard.errors import InputError
from edgeyard.manifest import TaskSpec


def adjusted(task: TaskSpec, frame: Mapping[str, Any], **fields: Any) -> TaskSpec:
    """The task with these fields of its frame and of itself changed. None leaves one as it is."""
    frame, fields = ({k: v for k, v in given.items() if v is not None} for given in (frame, fields))
    if frame.get("fit", task.frame.fit) != task.frame.fit:
        frame["crop_fraction"] = 1.0
    if task.classes and len(fields.get("classes", task.classes)) != len(task.classes):
        raise InputError(f"The model has {len(task.classes)} classes. Give as many names.")
    try:
        whole = task.model_dump() | fields | {"frame": task.frame.model_dump() | frame}
        return TaskSpec.model_validate(whole)
    except ValidationError as error:
        first = error.errors()[0]
        option = next(str(part) for part in first["loc"] if part != "frame").replace("_", "-")
        raise InputError(f"--{option} is not valid: {first['msg']}.") from None
