"""Running on the CPU through onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime

from edgeyard.bundle import GRAPH, Bundle, Tensors
from edgeyard.errors import CompileError, InputError, gist
from edgeyard.runtimes.backend import Backend, Settings


class Session(Backend):
    """Any ONNX graph. Unoptimised, it computes each node just as it is written."""

    description = f"onnxruntime {onnxruntime.__version__}"

    def __init__(
        self, graph: Path | bytes, threads: int | None = None, optimise: bool = False
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors come back as exceptions
        options.intra_op_num_threads = threads or 0
        # Workers that spin on after a run take the cores from pre- and post-processing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base
            raise CompileError(f"onnxruntime cannot load the graph: {gist(error)}") from error
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.threads = threads

    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
        except Exception as error:
            raise InputError(f"The graph failed on this input: {gist(error)}") from error


def evaluate(graph: bytes, feeds: Tensors) -> dict[str, np.ndarray]:
    return Session(graph).infer(feeds)


def open_backend(bundle: Bundle, settings: Settings) -> Backend:
    return Session(bundle.file(GRAPH), settings.threads, optimise=True)
