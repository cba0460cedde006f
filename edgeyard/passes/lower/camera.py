"""Adding preprocessing to a graph, so that it takes the camera's uint8 frame."""

import numpy as np
import onnx_ir as ir

from edgeyard.manifest import TaskSpec
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Changes, Pass
from edgeyard.tasks import uint8_inputs


def camera_inputs(task: TaskSpec) -> Pass:
    """Prepend (frame / 255 - mean) / std, with the changes of layout and channel order.

    Later passes fold the scale and the channel order into the first convolution.
    """
    frame = task.frame

    def run(model: ir.Model) -> Changes:
        edit = Editor(model)
        for index, old in enumerate(list(model.graph.inputs)):
            if old.name not in uint8_inputs(task):
                continue
            edit.anchor = model.graph[0]
            interleaved = old.name == "image" and frame.layout == "rgb-interleaved"
            shape = ir.Shape([1, *frame.size, 3]) if interleaved else old.shape
            raw = ir.val(old.name, ir.DataType.UINT8, shape)
            x = edit("Cast", raw, to=ir.DataType.FLOAT)
            if interleaved:
                x = edit("Transpose", x, perm=[0, 3, 1, 2])
            if old.name == "image":
                if not frame.layout.startswith(frame.colour):
                    x = edit("Gather", x, [2, 1, 0], axis=1)
                x = edit("Sub", x, 255 * np.reshape(frame.mean, (3, 1, 1)))
                x = edit("Div", x, 255 * np.reshape(frame.std, (3, 1, 1)))
            model.graph.inputs[index] = raw
            edit.replace({old: x}, module="camera")
        edit.finish()
        return Changes(edit.rewrites)

    return Pass("add uint8 preprocessing", run)
