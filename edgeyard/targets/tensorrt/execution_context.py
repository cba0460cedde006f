"""One execution context, with its own stream, buffers and CUDA graph."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.errors import DeviceError, first_line, format_list
from edgeyard.targets.tensorrt.cuda import Buffer, Gpu
from edgeyard.targets.tensorrt.engine_builder import logger_for

_NUMPY_TYPES = {"FLOAT": "float32", "HALF": "float16"}
_STAGES = ("input copy", "compute", "output copy")


def failure(trt: ModuleType, action: str) -> DeviceError:
    """An error that quotes TensorRT's last messages."""
    said = format_list(map(first_line, logger_for(trt).errors[-2:]))
    return DeviceError(f"TensorRT could not {action} ({said}). Check the GPU's free memory.")


class ExecutionContext:
    """For one thread at a time. Closing `owner` frees it."""

    def __init__(
        self, trt: ModuleType, gpu: Gpu, engine: Any, owner: ExitStack, graph: bool
    ) -> None:
        self._trt, self._gpu = trt, gpu
        self._stream, self._handle = gpu.stream(owner)
        self.context = engine.create_execution_context()
        # TensorRT requires a context to go before its engine.
        owner.callback(setattr, self, "context", None)
        if self.context is None:
            raise failure(trt, "set aside memory for the engine")
        self._inputs: dict[str, Buffer] = {}
        self.outputs: dict[str, Buffer] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            kind = engine.get_tensor_dtype(name).name  # 8.6 narrows int64
            dtype = np.dtype(_NUMPY_TYPES.get(kind, kind.lower()))
            buffer = gpu.allocate(owner, tuple(engine.get_tensor_shape(name)), dtype)
            self.context.set_tensor_address(name, buffer.device)
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self._inputs if is_input else self.outputs)[name] = buffer
        self._events = [gpu.event(owner) for _ in range(len(_STAGES) + 1)]
        self._replay: Callable | None = None
        # The first run does deferred set-up, which a graph must not hold.
        self.run({name: np.zeros_like(buffer.host) for name, buffer in self._inputs.items()})
        if graph:
            self._replay = gpu.capture(owner, self._stream, self._enqueue)

    def _enqueue(self) -> bool:
        return self.context.execute_async_v3(self._handle)

    def run(self, feeds: Tensors, mark: Callable[[], None] = lambda: None) -> None:
        """Leaves the answers in `outputs`. Calls `mark` before, between and after the stages."""
        gpu, stream = self._gpu, self._stream
        for name, buffer in self._inputs.items():
            buffer.host[...] = feeds[name]
        mark()
        for buffer in self._inputs.values():
            gpu.upload(buffer, stream)
        mark()
        if self._replay:
            self._replay()
        elif not self._enqueue():
            raise failure(self._trt, "run the engine")
        mark()
        for buffer in self.outputs.values():
            gpu.download(buffer, stream)
        mark()
        gpu.wait(stream)

    def timed_run(self, feeds: Tensors) -> dict[str, float]:
        """Run once, and return each stage's milliseconds by CUDA events."""
        events = iter(self._events)
        self.run(feeds, lambda: self._gpu.record(next(events), self._stream))
        spans = itertools.starmap(self._gpu.elapsed_ms, itertools.pairwise(self._events))
        return dict(zip(_STAGES, spans, strict=True))
