"""The file that `edgeyard bench --json` writes."""

import os
import platform
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

import edgeyard
from edgeyard import storage
from edgeyard.manifest import Origin, Record
from edgeyard.runtimes.backend import cpu_info, usable_cores

STAGES = ("preprocess", "inference", "postprocess")
# Paid when a slow-changing input changes, and so not part of a frame's total.
STATIC = "static"


class Environment(Record):
    time: str
    edgeyard: str
    python: str
    numpy: str
    system: str
    processor: str
    cores: int
    load_average: float


class Latency(Record):
    p50: float
    p90: float
    p99: float
    mean: float

    @classmethod
    def of(cls, samples: np.ndarray) -> "Latency":
        p50, p90, p99 = np.percentile(samples, [50, 90, 99]).tolist()
        return cls(p50=p50, p90=p90, p99=p99, mean=float(samples.mean()))


class Result(Record):
    bundle: str
    model: Origin
    graph_sha256: str
    target: str
    precision: str
    runtime: str
    threads: int | None
    frame_size: tuple[int, int] | None
    # By stage, and for a frame's three together under "total".
    latency_ms: dict[str, Latency]
    # Frames handled one after another: 1000 over the mean total.
    fps: float
    samples_ms: dict[str, list[float]]


class Report(Record):
    format: str = "edgeyard-bench"
    format_version: int = 1
    environment: Environment
    results: tuple[Result, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        with storage.replacing(Path(path)) as scratch:
            scratch.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def environment() -> Environment:
    return Environment(
        time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        edgeyard=edgeyard.__version__,
        python=platform.python_version(),
        numpy=np.__version__,
        system=platform.platform(),
        processor=cpu_info("model name"),
        cores=usable_cores(),
        load_average=os.getloadavg()[0],
    )
