"""Each runtime's own profiler."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeyard.benchmarks.profile.attribution import Kernel
from edgeyard.bundle import Bundle, Tensors
from edgeyard.errors import InputError, VerificationError
from edgeyard.runtimes import onnx_runtime
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.probe import probe_problem
from edgeyard.targets.openvino.backend import OpenVino
from edgeyard.targets.tensorrt.backend import TensorRt

SECONDS, FEWEST_RUNS, MOST_RUNS = 2.0, 5, 100
_WARM_UP_RUNS, _BATCHES = 2, 5


@dataclass(frozen=True)
class Timed:
    runtime: str
    threads: int | None
    runs: int
    ms: dict[Kernel, float]


def _warm_up(
    backend: Backend, bundle: Bundle, settings: Settings, runs: int | None
) -> tuple[Tensors, int]:
    """Runs it twice. Returns the input, and how many runs to time."""
    if settings.dla is not None and backend.processor == "cpu":
        raise InputError(f"{bundle.path} runs on the CPU. Leave out --dla.")
    if problem := probe_problem(backend, bundle):
        raise VerificationError(
            f"{bundle.path} is wrong on its probe here, so it was not profiled: {problem}. "
            "Export it again on this machine to find the cause."
        )
    feeds, start = bundle.probe()[0], time.perf_counter()
    backend.infer(feeds)
    fitting = int(SECONDS / (time.perf_counter() - start))
    return feeds, runs or min(max(fitting, FEWEST_RUNS), MOST_RUNS)


def _onnxruntime(bundle: Bundle, settings: Settings, runs: int | None) -> Timed:
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace")
        backend = onnx_runtime.open_backend(bundle, settings, profile_to=trace)
        feeds, runs = _warm_up(backend, bundle, settings, runs)
        for _ in range(runs):
            backend.infer(feeds)
        events = json.loads(Path(backend.session.end_profiling()).read_bytes(), strict=False)
    samples = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            samples[Kernel(event["name"], event["args"]["op_name"])].append(event["dur"] / 1000)
    ms = {kernel: float(np.median(times[-runs:])) for kernel, times in samples.items()}
    return Timed(backend.description, backend.threads, runs, ms)


def _openvino(bundle: Bundle, settings: Settings, runs: int | None) -> Timed:
    backend = OpenVino(bundle, settings, profile=True)
    feeds, runs = _warm_up(backend, bundle, settings, runs)
    # It gives only means since the first run, which is far the slowest. Differences leave that out.
    done, counts, totals = _WARM_UP_RUNS, [], []
    for count in sorted({done + runs * batch // _BATCHES for batch in range(_BATCHES + 1)}):
        for _ in range(count - done):
            backend.infer(feeds)
        done, layers = count, backend.request.profiling_info
        counts.append(count)
        totals.append([count * 1000 * layer.real_time.total_seconds() for layer in layers])
    medians = np.median(np.diff(totals, axis=0).T / np.diff(counts), axis=1).clip(0).tolist()
    fused = {
        op.get_friendly_name(): op.get_rt_info()["originalLayersNames"].astype(str)
        for op in backend.request.get_compiled_model().get_runtime_model().get_ops()
    }
    ms = {
        Kernel(f"{layer.node_name},{fused.get(layer.node_name, '')}", layer.node_type): median
        for layer, median in zip(layers, medians, strict=True)
        if median
    }
    return Timed(backend.description, backend.threads, runs, ms)


def _tensorrt(bundle: Bundle, settings: Settings, runs: int | None) -> Timed:
    with closing(TensorRt(bundle, settings)) as backend:
        feeds, runs = _warm_up(backend, bundle, settings, runs)
        ms = {Kernel(name): mean for name, mean in backend.layer_times(feeds, runs).items()}
        return Timed(backend.description, backend.threads, runs, ms)


PROFILERS: dict[str, Callable[[Bundle, Settings, int | None], Timed]] = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "tensorrt": _tensorrt,
}
