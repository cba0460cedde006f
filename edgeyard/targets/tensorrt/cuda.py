"""A GPU's streams and memory, through cuda-bindings or else pycuda, which has no graphs."""

import ctypes
import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from edgeyard.errors import DeviceError, PrerequisiteError, first_line, needs_extra


@dataclass(frozen=True)
class Buffer:
    """Device memory, and pinned host memory of the same size."""

    host: np.ndarray
    device: int


class Gpu(Protocol):
    """The CUDA calls that a runner needs. Closing an `owner` frees what was made for it."""

    name: str

    def current(self) -> AbstractContextManager:
        """Make its CUDA context current. Every other call must be inside this."""
        return nullcontext()

    def capture(self, owner: ExitStack, stream: Any, work: Callable[[], bool]) -> Callable | None:
        """A function that replays what `work` queues, or None where that cannot be recorded."""
        return None

    def free_bytes(self) -> int:
        """The free device memory."""

    def stream(self, owner: ExitStack) -> tuple[Any, int]:
        """A stream, and its handle for TensorRT."""

    def allocate(self, owner: ExitStack, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """Memory for one tensor."""

    def upload(self, buffer: Buffer, stream: Any) -> None:
        """Queue a copy to the device."""

    def download(self, buffer: Buffer, stream: Any) -> None:
        """Queue a copy to the host."""

    def wait(self, stream: Any) -> None:
        """Synchronise with the stream."""

    def event(self, owner: ExitStack) -> Any:
        """A CUDA event."""

    def record(self, event: Any, stream: Any) -> None:
        """Record the event on the stream."""

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """The time between two recorded events."""


def open_gpu() -> Gpu:
    """The first GPU, through whichever package is installed."""
    with needs_extra("tensorrt"):
        try:
            return _Bindings(importlib.import_module("cuda.bindings.runtime"))
        except ModuleNotFoundError:
            with suppress(ModuleNotFoundError):
                return _PyCuda(importlib.import_module("pycuda.driver"))
            raise


def _failure(action: str, said: object, opened: bool = True) -> DeviceError | PrerequisiteError:
    """Only a failure to open the GPU at all means that there is none."""
    return (DeviceError if opened else PrerequisiteError)(
        f"{action} failed: {said}. Check that there is a GPU with free memory, and that the "
        "package has the major version of its CUDA. `edgeyard doctor` says more."
    )


class _Bindings(Gpu):
    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        gpu = self._call("cudaGetDeviceProperties", 0)
        self.name = f"{gpu.name.decode()} (sm{gpu.major}{gpu.minor}, {gpu.multiProcessorCount} SMs)"

    def _call(self, name: str, *arguments: object) -> Any:
        try:
            status, *results = getattr(self._runtime, name)(*arguments)
        except RuntimeError as error:  # it cannot load the driver's library
            status, results = first_line(error), []
        if status != self._runtime.cudaError_t.cudaSuccess:
            opened = name != "cudaGetDeviceProperties"
            raise _failure(f"cuda-bindings' {name}", getattr(status, "name", status), opened)
        return results[0] if results else None

    def _make(self, owner: ExitStack, free: str, name: str, *arguments: object) -> Any:
        made = self._call(name, *arguments)
        # Unchecked: after a fault every call fails, which would hide the fault's own error.
        owner.callback(getattr(self._runtime, free), made)
        return made

    def free_bytes(self) -> int:
        return self._call("cudaMemGetInfo")

    def stream(self, owner: ExitStack) -> tuple[Any, int]:
        alone = self._runtime.cudaStreamNonBlocking
        stream = self._make(owner, "cudaStreamDestroy", "cudaStreamCreateWithFlags", alone)
        return stream, int(stream)

    def allocate(self, owner: ExitStack, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        size = max(1, math.prod(shape)) * dtype.itemsize
        device = self._make(owner, "cudaFree", "cudaMalloc", size)
        host = self._make(owner, "cudaFreeHost", "cudaMallocHost", size)
        memory = memoryview((ctypes.c_byte * size).from_address(int(host)))
        return Buffer(np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape), int(device))

    def upload(self, buffer: Buffer, stream: Any) -> None:
        host, kind = buffer.host, self._runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", buffer.device, host.ctypes.data, host.nbytes, kind, stream)

    def download(self, buffer: Buffer, stream: Any) -> None:
        host, kind = buffer.host, self._runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", host.ctypes.data, buffer.device, host.nbytes, kind, stream)

    def wait(self, stream: Any) -> None:
        self._call("cudaStreamSynchronize", stream)

    def event(self, owner: ExitStack) -> Any:
        return self._make(owner, "cudaEventDestroy", "cudaEventCreate")

    def record(self, event: Any, stream: Any) -> None:
        self._call("cudaEventRecord", event, stream)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return self._call("cudaEventElapsedTime", start, end)

    def capture(self, owner: ExitStack, stream: Any, work: Callable[[], bool]) -> Callable | None:
        # The global mode would break the CUDA calls of the program's other threads.
        mode = self._runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._call("cudaStreamBeginCapture", stream, mode)
        queued = work()
        with suppress(DeviceError):
            graph = self._make(owner, "cudaGraphDestroy", "cudaStreamEndCapture", stream)
            if queued:
                ready = self._make(owner, "cudaGraphExecDestroy", "cudaGraphInstantiate", graph, 0)
                return lambda: self._call("cudaGraphLaunch", ready, stream)
        self._runtime.cudaGetLastError()  # loops and branches cannot be captured; this clears that
        return None


class _PyCuda(Gpu):
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        try:
            driver.init()
            gpu = driver.Device(0)
        except driver.Error as error:
            raise _failure("pycuda", first_line(error), opened=False) from error
        try:
            self._context = gpu.retain_primary_context()  # the one that TensorRT uses
        except driver.Error as error:
            raise _failure("pycuda", first_line(error)) from error
        major, minor = gpu.compute_capability()
        count = gpu.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT)
        self.name = f"{gpu.name()} (sm{major}{minor}, {count} SMs)"

    @contextmanager
    def current(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except self._driver.Error as error:
            raise _failure("pycuda", first_line(error)) from error
        finally:
            self._context.pop()

    def free_bytes(self) -> int:
        return self._driver.mem_get_info()[0]

    def stream(self, owner: ExitStack) -> tuple[Any, int]:
        stream = self._driver.Stream()
        return stream, stream.handle

    def allocate(self, owner: ExitStack, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        host = self._driver.pagelocked_empty(max(1, math.prod(shape)), dtype)
        device = self._driver.mem_alloc(host.nbytes)
        owner.callback(device.free)
        return Buffer(host[: math.prod(shape)].reshape(shape), int(device))

    def upload(self, buffer: Buffer, stream: Any) -> None:
        self._driver.memcpy_htod_async(buffer.device, buffer.host, stream)

    def download(self, buffer: Buffer, stream: Any) -> None:
        self._driver.memcpy_dtoh_async(buffer.host, buffer.device, stream)

    def wait(self, stream: Any) -> None:
        stream.synchronize()

    def event(self, owner: ExitStack) -> Any:
        return self._driver.Event()

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return end.time_since(start)
