"""Running on the CPU through onnxruntime."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime

from edgeyard import storage
from edgeyard.bundle import GRAPH, Bundle, Tensors
from edgeyard.errors import CompileError, InputError, gist
from edgeyard.runtimes.backend import Backend, Settings, cpu_info, usable_cores


class Session(Backend):
    """Any ONNX graph. Unoptimised, it computes each node just as it is written."""

    description = f"onnxruntime {onnxruntime.__version__}"

    def __init__(
        self,
        graph: Path | bytes,
        threads: int | None = None,
        optimise: bool = False,
        save_to: Path | None = None,
        profile_to: Path | None = None,
    ) -> None:
        # Its default is the machine's cores, even where this process may use fewer.
        if threads is None and usable_cores() < (os.cpu_count() or 1):
            threads = usable_cores()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors come back as exceptions
        options.intra_op_num_threads = threads or 0
        # Workers that spin on after a run take the cores from pre- and post-processing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if save_to:
            options.optimized_model_filepath = str(save_to)
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        try:
            self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base
            raise CompileError(f"onnxruntime cannot load the graph: {gist(error)}") from error
        self._outputs = [output.name for output in self.session.get_outputs()]
        self.threads = threads

    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self._outputs, self.session.run(self._outputs, feeds), strict=True))
        except Exception as error:
            raise InputError(f"The graph failed on this input: {gist(error)}") from error


def evaluate(graph: bytes, feeds: Tensors) -> dict[str, np.ndarray]:
    return Session(graph).infer(feeds)


def open_backend(bundle: Bundle, settings: Settings) -> Backend:
    graph = bundle.file(GRAPH)
    # The optimised graph's layout suits only the vector width that it was made for.
    key = (Session.description, bundle.manifest.files[GRAPH], cpu_info("flags", "Features"))
    if settings.cache and (folder := storage.recent_dir("compiled", *key)):
        cached = folder / GRAPH
        with suppress(CompileError):  # absent or damaged
            return Session(cached, settings.threads)
        with suppress(CompileError, OSError), storage.replacing(cached) as scratch:
            return Session(graph, settings.threads, optimise=True, save_to=scratch)
    return Session(graph, settings.threads, optimise=True)
