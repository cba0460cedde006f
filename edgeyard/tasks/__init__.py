"""What surrounds a graph: reading data, pre- and post-processing, and drawing."""

from edgeyard.manifest import Manifest, TaskSpec
from edgeyard.tasks.base import FrameTask, Task, TensorTask
from edgeyard.tasks.classification import Classification
from edgeyard.tasks.segmentation import Segmentation

_TASKS = {"segmentation": Segmentation, "classification": Classification}


def frame_task(spec: TaskSpec) -> FrameTask:
    return _TASKS[spec.kind](spec)


def task_for(manifest: Manifest) -> Task:
    return (
        frame_task(manifest.task)
        if manifest.task
        else TensorTask(manifest.inputs, manifest.outputs)
    )
