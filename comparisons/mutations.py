"""Faults injected into trained models: which of them export and the probe catch, beside Polygraphy.

A fault is harmful if it costs over twice the default budget on frames that export never saw. Under
`python -m tests.without_vnni`, a kernel that really saturates is among them.
"""

import dataclasses
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader, IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

import edgeyard
from comparisons import faults
from comparisons.common import header, row
from comparisons.real_models import real_models
from edgeyard.exporters import rewriting
from edgeyard.runtimes import emulator, onnx_runtime, registry
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.probe import probe_problem
from edgeyard.targets.openvino import backend as open_vino

HARMFUL = 2
# The probe was tuned on faults at 0.05, 0.5 and 0.99 of the depth. These are others.
DEPTHS = (0.15, 0.4, 0.8)
SATURATION = "saturating kernel"


@dataclasses.dataclass
class Trial:
    """An engine, or an export, with one fault or with none."""

    model: str
    where: str
    fault: str | None
    cost: float
    refused: bool
    # The FP32 graph's outputs and the engine's: on Polygraphy's own input, then on a photograph.
    outputs: list


def optimised(model, exact_int8=True):
    graph = ir.to_proto(model).SerializeToString()
    return onnx_runtime.Session(graph, optimise=True, exact_int8=exact_int8)


def refuses_export(model, out, fault, depth):
    """With the fault as a last pass. In FP16, whose check of the passes is the widest."""
    lower = rewriting.lower

    def faulty(*arguments):
        faults.inject((lowered := lower(*arguments)).model, fault, depth)
        return lowered

    with mock.patch.object(rewriting, "lower", faulty):
        try:
            model.export(out, target="tensorrt")
        except edgeyard.VerificationError:
            return True
    return False


def other_runtimes(bundle):
    """Right engines for the bundle's graph, each of which rounds in its own way."""
    yield optimised(ir.load(bundle.file("model.onnx")))
    yield open_vino.OpenVinoBackend(bundle, Settings(cache=False))


def trials(model, scratch):
    data = {"precision": "int8", "data": model.seen}
    fp32 = model.export(scratch / "fp32", target="tensorrt", precision="fp32")
    bundles = {
        "FP32": fp32,
        "FP16": model.export(scratch / "fp16", target="tensorrt"),
        "INT8": model.export(scratch / "int8", target="onnxruntime", **data),
    }
    model.load_unseen(fp32)
    exact = optimised(ir.load(fp32.file("model.onnx")))
    metadata = TensorMetadata()
    for spec in fp32.manifest.inputs:
        metadata.add(spec.name, np.dtype(spec.dtype), spec.shape)
    inputs = [dict(DataLoader(input_metadata=metadata)[0]), model.feeds[0]]
    expected, right = [*map(exact.infer, inputs)], model.scores(exact.infer)

    def cost(engine):
        return max(right[name] - score for name, score in model.scores(engine.infer).items())

    def trial(where, fault, points, refused, engine):
        outputs = [*zip(expected, map(engine.infer, inputs), strict=True)]
        found = Trial(model.name, where, fault, points, bool(refused), outputs)
        if fault and points > HARMFUL and not refused:
            print(f"MISSED: {model.name}, {where}, {fault}: {points:.1f} points", file=sys.stderr)
        return found

    costs = {}
    for precision, bundle in bundles.items():
        for engine in other_runtimes(bundle):
            yield trial(precision, None, 0, probe_problem(engine, bundle), engine)
        graph = ir.load(bundle.file("model.onnx")).graph
        for mutation in faults.mutations(graph, DEPTHS):
            faulty = faults.inject(ir.load(bundle.file("model.onnx")), *mutation)
            engine = emulator.session(faulty) if precision == "FP16" else optimised(faulty)
            refused = probe_problem(engine, bundle)
            # The emulator is slow, so a fault that FP16's probe catches takes its cost in FP32.
            if precision != "FP16" or not refused or mutation not in costs:
                costs[mutation] = cost(engine)
            yield trial(precision, mutation[0], costs[mutation], refused, engine)
            if precision == "FP32":
                refused = refuses_export(model, scratch / "faulty", *mutation)
                yield trial("a pass", mutation[0], costs[mutation], refused, engine)
    yield trial("a pass", None, 0, False, exact)  # or the exports above would have raised
    if onnx_runtime.kernels_saturate():
        target = registry.get_target("onnxruntime")
        rules = dataclasses.replace(target.int8, saturating_pairs=False)
        with mock.patch.dict(registry._loaded, onnxruntime=dataclasses.replace(target, int8=rules)):
            bundle = model.export(scratch / "int8", max_drop="none", **data)
        engine = optimised(ir.load(bundle.file("model.onnx")), exact_int8=False)
        yield trial("INT8", SATURATION, cost(engine), probe_problem(engine, bundle), engine)


def polygraphy_refuses(trial, which, **tolerances):
    expected, actual = map(IterationResult, trial.outputs[which])
    return not all(SimpleCompareFunc(**tolerances)(actual, expected).values())


def best_tolerance(trials, which):
    """The one value of atol and rtol that gives the fewest wrong verdicts on these very trials."""
    needed = [
        max(np.max(np.abs(actual[n] - y) / (1 + np.abs(y))) for n, y in expected.items())
        for expected, actual in (trial.outputs[which] for trial in trials)
    ]
    faulty = np.array([trial.fault is not None for trial in trials])
    limits = 1.001 * np.sort(needed)
    # Right engines are few, so each counts as much as its share of them.
    wrong = [
        np.mean(np.less_equal(needed, x)[faulty]) + np.mean(np.greater(needed, x)[~faulty])
        for x in limits
    ]
    return float(limits[np.argmin(wrong)])


def report(found):
    judged = [trial for trial in found if trial.fault is None or trial.cost > HARMFUL]
    places = ("a pass", "FP32", "FP16", "INT8")
    judges = {"edgeyard": lambda trial: trial.refused}
    judges["Polygraphy, defaults"] = lambda trial: polygraphy_refuses(trial, 0)
    for which, on in enumerate(("", ", on a photograph")):
        best = best_tolerance(judged, which)
        judges[f"Polygraphy, best tolerance ({best:.2g}){on}"] = lambda trial, x=which, t=best: (
            polygraphy_refuses(trial, x, atol=t, rtol=t)
        )
    header("Judge", *(f"Missed in {place}" for place in places), "False alarms")
    totals = Counter(trial.where if trial.fault else None for trial in judged)
    for name, refuses in judges.items():
        wrong = Counter(x.where if x.fault else None for x in judged if refuses(x) != bool(x.fault))
        row(name, *(f"{wrong[place]} of {totals[place]}" for place in (*places, None)))
    header("Fault", "Injected", "Harmful", "Harmful and caught", "Harmless and caught")
    for fault in (*faults.FAULTS, SATURATION):
        each = [(x.cost > HARMFUL, x.refused) for x in found if x.fault == fault]
        harmful = sum(harm for harm, _ in each)
        row(fault, len(each), harmful, each.count((True, True)), each.count((False, True)))


def default_exports(model, scratch):
    for target in registry.registered():
        (check, *_) = model.export(scratch / "default", target=target).manifest.verification.checks
        yield f"{max(check.errors.values()):.1e}"


def main():
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    with tempfile.TemporaryDirectory() as folder:
        models = real_models(scratch := Path(folder)) or []
        models = [model for model in models if model.name in sys.argv[1:] or not sys.argv[1:]]
        if models:
            header("Error in the default precision", *registry.registered())
            for model in models:
                row(model.name, *default_exports(model, scratch))
            report([trial for model in models for trial in trials(model, scratch)])


if __name__ == "__main__":
    main()
