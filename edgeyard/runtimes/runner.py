"""Loading a bundle and calling it."""

import copy
import importlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from edgeyard.bundle import Bundle, Tensors
from edgeyard.errors import InputError, VerificationError, needs_extra
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.overlap import overlapped
from edgeyard.runtimes.static_stage import StaticStage
from edgeyard.tasks import task_for
from edgeyard.tasks.base import FrameTask, Inputs, Task

_BACKENDS = {
    "onnxruntime": "edgeyard.runtimes.onnx_runtime",
    "openvino": "edgeyard.targets.openvino.backend",
    "tensorrt": "edgeyard.targets.tensorrt.backend",
    "oak": "edgeyard.targets.oak.backend",
}
_EMULATOR = "edgeyard.runtimes.emulator"
# The settings that only one target takes.
_TAKEN_BY = {"dla": "tensorrt", "device": "oak", "camera": "oak"}


def open_backend(bundle: Bundle, settings: Settings, emulate: bool = False) -> Backend:
    target = bundle.manifest.target
    if not emulate and target not in _BACKENDS:
        raise InputError(f"{bundle.path} is for the unknown target '{target}'. Upgrade edgeyard.")
    for name, taker in _TAKEN_BY.items():
        if getattr(settings, name) != getattr(Settings, name) and (emulate or target != taker):
            raise InputError(
                f"'{name}' needs a bundle for {taker}, on its device, and {bundle.path} is "
                f"{'emulated' if emulate else f'for {target}'}. Leave it out."
            )
    with needs_extra("emulate" if emulate else target):
        module = importlib.import_module(_EMULATOR if emulate else _BACKENDS[target])
    return module.open_backend(bundle, settings)


def require_finite(task: Task, outputs: Tensors, frame: str | None = None) -> Tensors:
    """Return the outputs, unless they hold NaN or infinity, which decode as class 0 or no box.

    A model with no task is exempt, since its caller sees the numbers themselves.
    """
    for name, output in outputs.items() if isinstance(task, FrameTask) else ():
        if not np.isfinite(output).all():
            raise VerificationError(
                f"The model's '{name}' holds NaN or infinity on "
                f"{f'frame {frame}' if frame else 'this frame'}, so there is no answer. Check the "
                "source model on that frame, or export with a wider --precision."
            )
    return outputs


def _snapshot(inputs: Inputs) -> Inputs:
    return {
        name: np.array(given) if isinstance(given, memoryview) else copy.deepcopy(given)
        for name, given in inputs.items()
    }


class Runner:
    """A loaded bundle. Call it with its inputs by name, from any thread."""

    def __init__(
        self, bundle: Bundle, settings: Settings, emulate: bool = False, task: Task | None = None
    ) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.task = task or task_for(bundle)
        self.static = StaticStage(bundle, settings.threads) if self.manifest.static_inputs else None
        self._backend: Backend | None = open_backend(bundle, settings, emulate)

    def preprocess(self, inputs: Inputs) -> Tensors:
        """The per-frame graph's inputs."""
        feeds = self.task.preprocess(inputs)
        return self.static(feeds) if self.static else feeds

    def postprocess(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        """The answer, from the per-frame graph's outputs."""
        return self.task.postprocess(require_finite(self.task, outputs), inputs)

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
        return self.postprocess(self.backend.infer(self.preprocess(inputs)), inputs)

    def stream(self, samples: Iterable[Inputs]) -> Iterator[tuple[Inputs, dict[str, np.ndarray]]]:
        """Each sample with its answer, in order, overlapping as many as the device can.

        A generator may refill its arrays, so where frames overlap its samples are copied.
        """

        def answered(inputs: Inputs) -> tuple[Inputs, dict[str, np.ndarray]]:
            return inputs, self(**inputs)

        if (contexts := self.backend.contexts) == 1:
            yield from map(answered, samples)
        else:
            steady = samples if isinstance(samples, list | tuple) else map(_snapshot, samples)
            yield from overlapped(answered, steady, contexts, contexts)

    def frames(self) -> Iterator[np.ndarray]:
        """The camera's newest frame each time, as uint8 RGB, if loaded with `camera=True`."""
        return self.backend.frames()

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
    dla: int | None = None,
    device: str | None = None,
    camera: bool = False,
) -> Runner:
    """Open a bundle on its target, or with `emulate` on the CPU at the target's precision.

    With `build=False`, a TensorRT bundle that has no engine for this GPU is an error. `dla` is
    a Jetson's DLA core. `device` is an OAK's id or address, and `camera` starts its camera.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    settings = Settings(threads, build=build, dla=dla, device=device, camera=camera)
    return Runner(Bundle.open(bundle), settings, emulate)
