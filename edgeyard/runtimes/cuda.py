"""A CUDA stream and its memory, through cuda-bindings."""

import ctypes
import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import runtime

from edgeyard.errors import PrerequisiteError


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(runtime, name)(*arguments)
    except RuntimeError as error:  # it cannot load the driver's library
        status, results = error, []
    if status != runtime.cudaError_t.cudaSuccess:
        raise PrerequisiteError(
            f"CUDA's {name} failed: {getattr(status, 'name', status)}. Check that there is a GPU "
            "with free memory, and that cuda-bindings has the major version of its CUDA."
        )
    return results[0] if results else None


def gpu_name() -> str:
    gpu = _call("cudaGetDeviceProperties", 0)
    return f"{gpu.name.decode()} (sm{gpu.major}{gpu.minor}, {gpu.multiProcessorCount} SMs)"


@dataclass(frozen=True)
class Buffer:
    """Device memory, and pinned host memory of the same size."""

    host: np.ndarray
    device: int


class Stream(ExitStack):
    """Closing it frees everything that it allocated."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = _call("cudaStreamCreate")
        self.callback(_call, "cudaStreamDestroy", self._stream)
        self.handle = int(self._stream)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        size = max(1, math.prod(shape)) * dtype.itemsize
        device = _call("cudaMalloc", size)
        self.callback(_call, "cudaFree", device)
        host = _call("cudaMallocHost", size)
        self.callback(_call, "cudaFreeHost", host)
        memory = memoryview((ctypes.c_byte * size).from_address(int(host)))
        return Buffer(np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape), int(device))

    def upload(self, buffer: Buffer) -> None:
        self._copy(buffer.device, buffer.host.ctypes.data, buffer, "cudaMemcpyHostToDevice")

    def download(self, buffer: Buffer) -> None:
        self._copy(buffer.host.ctypes.data, buffer.device, buffer, "cudaMemcpyDeviceToHost")

    def _copy(self, to: int, source: int, buffer: Buffer, direction: str) -> None:
        kind = getattr(runtime.cudaMemcpyKind, direction)
        _call("cudaMemcpyAsync", to, source, buffer.host.nbytes, kind, self._stream)

    def wait(self) -> None:
        _call("cudaStreamSynchronize", self._stream)
