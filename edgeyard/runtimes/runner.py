"""Loading a bundle and calling it."""

import importlib
import os
from typing import Any

import numpy as np

from edgeyard.bundle import Bundle, Tensors
from edgeyard.errors import InputError, PrerequisiteError, needs_extra
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.static_stage import StaticStage
from edgeyard.tasks import task_for
from edgeyard.tasks.base import Inputs

_BACKENDS = {
    "onnxruntime": "edgeyard.runtimes.onnx_runtime",
    "openvino": "edgeyard.runtimes.open_vino",
    "tensorrt": "edgeyard.runtimes.tensor_rt",
}
_EMULATOR = "edgeyard.runtimes.emulator"


def open_backend(bundle: Bundle, settings: Settings, emulate: bool = False) -> Backend:
    target = bundle.manifest.target
    if not emulate and target not in _BACKENDS:
        raise PrerequisiteError(
            f"edgeyard has no runner for the {target} target. Load the bundle's files from your "
            "own program, or see its answers on the CPU with `edgeyard run --emulate`."
        )
    with needs_extra("emulate" if emulate else target):
        module = importlib.import_module(_EMULATOR if emulate else _BACKENDS[target])
    return module.open_backend(bundle, settings)


class Runner:
    """A loaded bundle. Call it with its inputs by name, from any thread."""

    def __init__(self, bundle: Bundle, settings: Settings, emulate: bool = False) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.task = task_for(bundle)
        self.static = StaticStage(bundle, settings.threads) if self.manifest.static_inputs else None
        self._backend: Backend | None = open_backend(bundle, settings, emulate)

    def prepare(self, inputs: Inputs) -> Tensors:
        """The per-frame graph's inputs."""
        feeds = self.task.prepare(inputs)
        return self.static(feeds) if self.static else feeds

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise InputError("This runner is closed. Load the bundle again.")
        return self._backend

    def __call__(self, /, *unnamed: Any, **inputs: Any) -> dict[str, np.ndarray]:
        if unnamed:
            raise InputError(
                f"Pass each input by name, as in runner({self.task.input_names[0]}=...)."
            )
        return self.task.finish(self.backend.infer(self.prepare(inputs)), inputs)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    bundle: str | os.PathLike[str],
    threads: int | None = None,
    *,
    emulate: bool = False,
    build: bool = True,
) -> Runner:
    """Open a bundle on its target, or with `emulate` on the CPU at the target's precision.

    With `build=False`, a TensorRT bundle that has no engine for this GPU is an error.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    return Runner(Bundle.open(bundle), Settings(threads, build=build), emulate)
