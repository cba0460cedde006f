"""What the default budget predicts for trained models, beside what they lose on unseen frames.

`python -m comparisons.budgets [MODEL...] [TARGET or PRECISION...]`.
Under `python -m tests.without_vnni` it shows a CPU that has only AVX2.
"""

import sys
import tempfile
from pathlib import Path

import edgeyard
from comparisons.common import header, row
from comparisons.real_models import Faces, real_models
from edgeyard.data.samples import Samples
from edgeyard.verification.budget import Budget, describe_drop, signed
from edgeyard.verification.evaluator import Evaluator
from edgeyard.verification.splits import Part

ROUTES = [(target, "int8") for target in ("onnxruntime", "openvino", "tensorrt")]
ROUTES += [("tensorrt", "fp16"), ("oak", "fp16")]


def outputs_of(runner):
    return lambda inputs: runner.backend.infer(runner.preprocess(inputs))


def report(model, routes, scratch):
    with edgeyard.load(model.export(scratch / "fp32").path) as exact:
        samples = Samples(model.unseen, exact.task)
        part = Part(samples, range(samples.count))
        evaluator = Evaluator(exact.task, part, outputs_of(exact), Budget(), scratch)
    for target, precision in routes:
        asked = {"target": target, "precision": precision, "data": model.seen}
        manifest = model.export(scratch / "bundle", **asked).manifest
        emulate = target in ("tensorrt", "oak")
        with edgeyard.load(scratch / "bundle", emulate=emulate) as runner:
            measured = evaluator.evaluate(outputs_of(runner))
        expected = manifest.verification.accuracy
        predicted = (describe_drop(n, x, expected.intervals[n]) for n, x in expected.drops.items())
        scored = (
            f"{signed(score, each.drop)} ± {196 * each.standard_error:.2f}"
            for score, each in measured.labelled.items()
        )
        dla = "" if not manifest.dla else ", DLA too" * (manifest.dla.outcome == "holds")
        row(
            model.name,
            f"`{target}`, {precision.upper()}{dla}",
            f"{manifest.attempts[-1].reduced_share:.0%}",
            "; ".join(predicted).replace(" points", ""),
            "; ".join(scored),
            f"{expected.changed:.1%}, {measured.changed:.1%}",
        )


def main(asked, scratch):
    if not (models := real_models(scratch)):
        return
    labelled = [model for model in models if not isinstance(model, Faces)]
    routes = [route for route in ROUTES if asked & set(route)] or ROUTES
    header("Model", "Target", "MACs reduced", "Predicted", "Measured", "Changed: at export, unseen")
    for model in [each for each in labelled if each.name.split()[0] in asked] or labelled:
        report(model, routes, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(set(sys.argv[1:]), Path(folder))
