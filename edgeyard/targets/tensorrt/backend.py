"""Running through TensorRT, with the engine built on first use and kept for this GPU."""

import importlib
import json
import logging
import queue
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from edgeyard import storage
from edgeyard.bundle import CALIBRATION_CACHE, DLA_GRAPH, GRAPH, Bundle, Tensors
from edgeyard.errors import InputError, PrerequisiteError, VerificationError, first_line
from edgeyard.runtimes.backend import Backend, DeviceFacts, Settings
from edgeyard.runtimes.probe import probe_problem
from edgeyard.targets.tensorrt import cuda, engine_store
from edgeyard.targets.tensorrt.engine_builder import (
    Dla,
    build_engine,
    has_precision_flags,
    logger_for,
)
from edgeyard.targets.tensorrt.execution_context import ExecutionContext, failure

log = logging.getLogger("edgeyard")
# In an engine for the DLA: its own subgraphs, and what only hands tensors to and from them.
_NOT_FALLBACK = ("DLA", "Reformat", "NoOp", "Constant")


def import_tensorrt() -> ModuleType:
    try:
        return importlib.import_module("tensorrt")
    except ImportError as error:
        raise PrerequisiteError(
            f"TensorRT is not available ({first_line(error)}). On a Jetson, use JetPack's copy "
            "from a "
            "venv made with --system-site-packages. Elsewhere, `edgeyard run --emulate` shows "
            "the bundle's answers."
        ) from error


class TensorRt(Backend):
    processor = "gpu"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._trt = trt = import_tensorrt()
        self._gpu, self._bundle, self._dla = cuda.open_gpu(), bundle, settings.dla
        # Engines for one DLA core suit the other, so this leaves the core out.
        self._built_for = f"TensorRT {trt.__version__} on {self._gpu.name}"
        self.description = self._built_for + ("" if self._dla is None else f", DLA {self._dla}")
        # One lane copies while the other computes. A DLA core has room for few contexts.
        self.contexts = 2 if self._dla is None else 1
        self._engine: Any = None
        self._owned = ExitStack()
        # A lone None means that no engine is loaded.
        self._idle: queue.LifoQueue[ExecutionContext | None] = queue.LifoQueue()
        self._idle.put(None)
        try:
            with self._gpu.current():
                # Some releases parse operators, such as InstanceNormalization, into plugins.
                trt.init_libnvinfer_plugins(logger_for(trt), "")
                self._runtime = trt.Runtime(logger_for(trt))
                if self._dla is not None:
                    self._select_dla(self._dla)
                self.engine_path = self._load_or_build(settings.build)
        except BaseException:
            self.close()
            raise

    def _select_dla(self, core: int) -> None:
        if core not in range(cores := self._runtime.num_DLA_cores):
            advice = f"Give --dla from 0 to {cores - 1}." if cores else "Leave out --dla."
            raise InputError(f"{self._built_for} has {cores or 'no'} DLA cores. {advice}")
        manifest = self._bundle.manifest
        if manifest.precision == "fp32":
            raise InputError("A DLA has no FP32. Export with --precision fp16 or int8.")
        if manifest.precision == "int8" and DLA_GRAPH not in manifest.files:
            raise InputError(
                f"{self._bundle.path} has no INT8 graph for a DLA: a DLA quantises every tensor, "
                "and export leaves that graph out when it misses the budget. Leave out --dla, or "
                "export with --precision fp16 or a larger --max-drop."
            )
        self._runtime.DLA_core = core

    def _load_or_build(self, may_build: bool) -> Path:
        bundle, manifest, on_dla = self._bundle, self._bundle.manifest, self._dla is not None
        by_cache = on_dla and manifest.precision == "int8" and has_precision_flags(self._trt)
        sources = (DLA_GRAPH, CALIBRATION_CACHE) if by_cache else (GRAPH,)
        rules = manifest.dla_rules if by_cache else None
        built_from = manifest.precision, manifest.fp32_nodes, *map(manifest.files.get, sources)
        key = storage.short_hash(self._built_for, *built_from) + "-dla" * on_dla
        for path, engine in engine_store.stored(bundle, key):
            if self._activate(engine) and not probe_problem(self, bundle, rules):
                return path
            self.close()
        if not may_build:
            raise PrerequisiteError(
                f"{bundle.path} has no sound engine for {self.description}. Run: edgeyard build "
                f"{bundle.path}{f' --dla {self._dla}' if on_dla else ''}"
            )
        log.info("Building an engine, which can take minutes")
        graph, *calibration = (bundle.file(source).read_bytes() for source in sources)
        engine = build_engine(
            self._trt,
            graph,
            manifest.precision,
            manifest.fp32_nodes,
            dla=None if self._dla is None else Dla(self._dla, *calibration),
            timing_cache=engine_store.timing_cache(self._built_for),
        )
        if not self._activate(engine):
            raise failure(self._trt, "load the engine that it built")
        if problem := probe_problem(self, bundle, rules):
            advice = "Leave out --dla." if on_dla else "Export again with a wider --precision."
            raise VerificationError(
                f"The engine from {self.description} is wrong on the bundle's probe, and was not "
                f"kept: {problem}. {advice}"
            )
        return engine_store.keep(bundle, key, engine)

    def _activate(self, serialized: bytes) -> bool:
        """False for an engine that is damaged, or from another GPU or version."""
        free = self._gpu.free_bytes()
        self._engine = self._runtime.deserialize_cuda_engine(serialized)
        if self._engine is None:
            return False
        # A CUDA graph cannot hold work for the DLA.
        contexts = [
            self._new_lane(self._owned, graph=self._dla is None) for _ in range(self.contexts)
        ]
        self._memory_mb = max(0, free - self._gpu.free_bytes()) / 1e6
        self._idle.get()
        for lane in contexts:
            self._idle.put(lane)
        return True

    def _new_lane(self, owner: ExitStack, graph: bool) -> ExecutionContext:
        return ExecutionContext(self._trt, self._gpu, self._engine, owner, graph)

    @contextmanager
    def _lane(self) -> Iterator[ExecutionContext]:
        lane = self._idle.get()
        try:
            if lane is None:
                raise InputError("This runner is closed. Load the bundle again.")
            with self._gpu.current():
                yield lane
        finally:
            self._idle.put(lane)

    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        with self._lane() as lane:
            lane.run(feeds)
            specs = self._bundle.manifest.outputs
            return {spec.name: lane.outputs[spec.name].host.astype(spec.dtype) for spec in specs}

    def stage_times(self, feeds: Tensors, runs: int) -> dict[str, list[float]]:
        with self._lane() as lane:
            timed = [lane.timed_run(feeds) for _ in range(runs)]
        return {stage: [run[stage] for run in timed] for stage in timed[0]}

    def layer_times(self, feeds: Tensors, runs: int) -> dict[str, float]:
        """Mean milliseconds by TensorRT's name for the layer, in the order that they run."""
        totals: Counter[str] = Counter()

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                totals[layer_name] += ms  # type: ignore[assignment]

        # A profiler slows its context for good, and sees nothing of a CUDA graph.
        with self._lane(), ExitStack() as owner:
            lane, profiler = self._new_lane(owner, graph=False), Profiler()
            lane.context.profiler = profiler
            for _ in range(runs):
                lane.run(feeds)
        return {name: ms / runs for name, ms in totals.items()}

    def device_facts(self) -> DeviceFacts:
        fell_back: tuple[str, ...] = ()
        if self._dla is not None:
            with self._lane():
                inspector = self._engine.create_engine_inspector()
                listing = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
            layers = json.loads(listing)["Layers"]
            fell_back = tuple(x["Name"] for x in layers if x["LayerType"] not in _NOT_FALLBACK)
        return DeviceFacts(self._gpu.name, self._memory_mb, dla_core=self._dla, fell_back=fell_back)

    def close(self) -> None:
        for _ in range(self.contexts):  # waits for the calls in progress
            if self._idle.get() is None:
                break
        try:
            with self._gpu.current():
                self._owned.close()
                self._engine = None
        finally:
            self._idle.put(None)


open_backend = TensorRt


def build_ahead(bundle: Bundle, dla: int | None = None) -> tuple[Path, str, DeviceFacts]:
    """Make sure that this GPU has its engine. Returns the file, and what it is for."""
    if bundle.manifest.target != "tensorrt":
        raise InputError(f"{bundle.path} is for {bundle.manifest.target}, and needs no build step.")
    with closing(TensorRt(bundle, Settings(dla=dla))) as backend:
        if not engine_store.is_lasting(bundle, backend.engine_path):
            raise InputError(
                f"The engine cannot be kept: neither {bundle.path} nor {storage.cache_path()} can "
                "be written. Set EDGEYARD_CACHE to a folder that can."
            )
        return backend.engine_path, backend.description, backend.device_facts()
