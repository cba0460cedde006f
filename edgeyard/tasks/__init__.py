"""What surrounds a graph: reading data, pre- and post-processing, and drawing."""

from edgeyard.bundle import Bundle
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import Files, FrameTask, Task, TensorTask
from edgeyard.tasks.classification import Classification
from edgeyard.tasks.detection import Detection
from edgeyard.tasks.grounding import Grounding
from edgeyard.tasks.segmentation import Segmentation

_TASKS: dict[str, type[FrameTask]] = {
    "segmentation": Segmentation,
    "classification": Classification,
    "grounding": Grounding,
    "detection": Detection,
}


def frame_task(spec: TaskSpec, files: Files) -> FrameTask:
    return _TASKS[spec.kind](spec, files)


def task_for(bundle: Bundle) -> Task:
    manifest = bundle.manifest
    if manifest.task is None:
        return TensorTask(manifest.model_inputs, manifest.outputs)
    return frame_task(manifest.task, bundle.file)
