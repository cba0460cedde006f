"""Tiny bundles, and benchmark results with chosen figures."""

import numpy as np
import onnx

import edgeyard
from edgeyard.benchmarks.results import STAGES, BenchReport, Latency, Power
from tests.graphs import Graph

POWER = Power(meter="a meter", idle_w=2, loaded_w=8, joules_per_frame=0.08, frames_per_joule=12.5)


def tiny_bundle(out, target="onnxruntime", head=1, side=32):
    """Two convolutions in `body`, and `head` wide ones in `head.fuse`."""
    g = Graph()
    x, modules = g.input(1, 16, side, side), ["body.0", "body.1", *["head.fuse"] * head]
    for module in modules:
        x = g.Relu(g.conv(x, 16, 16, (7, 7) if module == "head.fuse" else (3, 3)))
    for index, node in enumerate(g.nodes):
        node.name = f"{modules[index // 2]}.{node.op_type.lower()}/{node.op_type}_{index}"
    onnx.save(g.model(x), out.with_suffix(".onnx"))
    return edgeyard.export(out.with_suffix(".onnx"), out=out, target=target)


def measured(bundle):
    return edgeyard.bench(bundle, threads=1, runs=30, latency_only=True)


def store(path, report, ms=10.0, frames=120, machine=None, **fields):
    """Save `report`'s first result, with frames of about `ms` and these other changes."""
    inference = ms * np.random.RandomState(0).uniform(1, 1.01, frames)
    samples = dict.fromkeys(STAGES, np.zeros(frames)) | {"inference": inference}
    timing = {
        "samples_ms": {stage: x.tolist() for stage, x in samples.items()},
        "latency_ms": {name: Latency.of(x) for name, x in (samples | {"total": inference}).items()},
        "fps": 1000 / inference.mean(),
    }
    BenchReport(
        environment=report.environment.model_copy(update=machine),
        results=[report.results[0].model_copy(update=timing | fields)],
    ).save(path)
    return path


def store_scores(path, report, *scored, data="some frames"):
    """Each of `scored` holds changes to a row with an mIoU of 0.9 for `report`'s first graph."""
    from edgeyard.benchmarks.scoring.evaluate import Evaluation, ModelScores

    result = report.results[0]
    row = result.model_dump(
        include={"model", "bundle_id", "graph_sha256", "precision", "runtime"}
    ) | {
        "name": result.bundle,
        "emulated": False,
        "headline": "mIoU",
        "scores": {"mIoU": 0.9, "F1": 0.5},
    }
    rows = [ModelScores(**row | changes) for changes in scored or [{}]]
    Evaluation(data=data, against="labels", results=rows).save(path)
    return path
