"""Running through TensorRT, with the engine built on first use and kept for this GPU."""

import importlib
import logging
import os
import threading
from contextlib import closing
from pathlib import Path
from types import ModuleType

import numpy as np

from edgeyard import storage
from edgeyard.bundle import ENGINES, GRAPH, Bundle, Tensors
from edgeyard.errors import (
    InputError,
    PrerequisiteError,
    VerificationError,
    gist,
    needs_extra,
    some,
)
from edgeyard.runtimes import agreement
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.engine_builder import build_engine, logger_for

_NUMPY_TYPES = {"FLOAT": "float32", "HALF": "float16"}


def import_tensorrt() -> ModuleType:
    try:
        return importlib.import_module("tensorrt")
    except ImportError as error:
        raise PrerequisiteError(
            f"TensorRT is not available ({gist(error)}). On a Jetson, use JetPack's copy from a "
            "venv made with --system-site-packages. Elsewhere, `edgeyard run --emulate` shows "
            "the bundle's answers."
        ) from error


class TensorRt(Backend):
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._trt = trt = import_tensorrt()
        with needs_extra("tensorrt"):
            from edgeyard.runtimes import cuda
        self.description = f"TensorRT {trt.__version__} on {cuda.gpu_name()}"
        self._bundle, self._lock = bundle, threading.Lock()
        self._runtime = trt.Runtime(logger_for(trt))
        self._stream = cuda.Stream()
        self._inputs: dict[str, cuda.Buffer] = {}
        self._outputs: dict[str, cuda.Buffer] = {}
        try:
            self.engine_path = self._load_or_build(settings)
        except BaseException:
            self.close()
            raise

    def _load_or_build(self, settings: Settings) -> Path:
        bundle = self._bundle
        name = f"{storage.short_hash(self.description, bundle.manifest.files[GRAPH])}.engine"
        path = bundle.path / ENGINES / name
        if not path.exists() and not os.access(bundle.path, os.W_OK):
            path = storage.cache_dir(ENGINES) / name
        if path.exists() and self._activate(path.read_bytes()):
            return path
        if not settings.build:
            raise PrerequisiteError(
                f"{bundle.path} has no engine for {self.description}. "
                f"Run: edgeyard build {bundle.path}"
            )
        logging.getLogger("edgeyard").info("Building an engine, which can take minutes")
        graph, manifest = bundle.file(GRAPH).read_bytes(), bundle.manifest
        engine = build_engine(self._trt, graph, manifest.precision, manifest.fp32_nodes)
        if not self._activate(engine):
            raise self._failure("load the engine that it built")
        feeds, expected = bundle.probe()
        if problem := agreement.disagreement(
            self.infer(feeds), expected, bundle.manifest.tolerance
        ):
            raise VerificationError(
                f"The engine from {self.description} is wrong on the bundle's probe, and was not "
                f"kept: {problem}. Export again with --precision fp32."
            )
        with storage.replacing(path) as scratch:
            scratch.write_bytes(engine)
        return path

    def _activate(self, serialized: bytes) -> bool:
        """False for an engine that is damaged, or from another GPU or version."""
        self._engine = engine = self._runtime.deserialize_cuda_engine(serialized)
        if engine is None:
            return False
        self._context = engine.create_execution_context()
        if self._context is None:
            raise self._failure("set aside memory for the engine")
        self._inputs, self._outputs = {}, {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            kind = engine.get_tensor_dtype(name).name  # 8.6 narrows int64
            dtype = np.dtype(_NUMPY_TYPES.get(kind, kind.lower()))
            buffer = self._stream.allocate(tuple(engine.get_tensor_shape(name)), dtype)
            self._context.set_tensor_address(name, buffer.device)
            is_input = engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
            (self._inputs if is_input else self._outputs)[name] = buffer
        return True

    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        with self._lock:
            for name, buffer in self._inputs.items():
                buffer.host[...] = feeds[name]
                self._stream.upload(buffer)
            if not self._context.execute_async_v3(self._stream.handle):
                raise self._failure("run the engine")
            for buffer in self._outputs.values():
                self._stream.download(buffer)
            self._stream.wait()
            specs = self._bundle.manifest.outputs
            return {spec.name: self._outputs[spec.name].host.astype(spec.dtype) for spec in specs}

    def _failure(self, action: str) -> PrerequisiteError:
        said = some(map(gist, logger_for(self._trt).errors[-2:]))
        return PrerequisiteError(
            f"TensorRT could not {action} ({said}). Check the GPU's free memory."
        )

    def close(self) -> None:
        with self._lock:
            self._inputs, self._outputs = {}, {}
            self._context = None  # TensorRT requires the context to go before its engine
            self._engine = None
            self._stream.close()


open_backend = TensorRt


def build_ahead(bundle: Bundle) -> tuple[Path, str]:
    """Make sure that this GPU has its engine. Returns the file, and what it is for."""
    if bundle.manifest.target != "tensorrt":
        raise InputError(f"{bundle.path} is for {bundle.manifest.target}, and needs no build step.")
    with closing(TensorRt(bundle, Settings())) as backend:
        return backend.engine_path, backend.description
