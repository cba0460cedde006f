"""The passes that an export applies, and finding the one to blame when verification fails."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from edgeyard.calibration.half import to_half
from edgeyard.errors import CompileError, InputError, some
from edgeyard.exporters.source import Source
from edgeyard.manifest import TaskSpec
from edgeyard.passes import cost
from edgeyard.passes.camera import camera_inputs
from edgeyard.passes.clean_up import clean_up
from edgeyard.passes.contract import Journal
from edgeyard.passes.folding import apply_folds
from edgeyard.passes.lowering import apply_lowerings
from edgeyard.runtimes import agreement, emulator
from edgeyard.targets import Target
from edgeyard.verification.compare import Case
from edgeyard.verification.layers import first_diverging_layer

# An ONNX file holds 2 GiB, and verification runs in FP32.
MOST_PARAMETERS = 500_000_000


def keep_outputs(source: Source, wanted: Sequence[str]) -> Source:
    """The source with only these outputs, so that the heads used in training alone fall away."""
    if not wanted:
        return source
    names = {source.returned_as.get(name, name): name for name in source.evaluate(source.examples)}
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(f"The model has no output {some(unknown)}. It has {some(names, 9)}.")
    kept = {names[name] for name in wanted}

    def capture() -> ir.Model:
        model = source.capture()
        model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in kept]
        return model

    return replace(
        source,
        capture=capture,
        evaluate=lambda x: {name: y for name, y in source.evaluate(x).items() if name in kept},
    )


def rewrite(
    model: ir.Model,
    task: TaskSpec | None,
    target: Target,
    precision: str,
    after_change: Callable[[str], None] | None = None,
) -> Journal:
    if (parameters := cost.measure(model.graph).parameters) > MOST_PARAMETERS:
        raise CompileError(
            f"The model has {parameters:,} parameters. The limit is {MOST_PARAMETERS:,}."
        )
    journal = Journal(model, after_change)
    if task:
        journal.apply(camera_inputs(task))
    apply_folds(journal)
    apply_lowerings(journal, target)
    journal.apply(clean_up(target))
    if precision == "fp16":
        journal.apply(to_half(target))
    return journal


class _Diverged(Exception):
    pass


def blame(
    captured: ir.Model,
    task: TaskSpec | None,
    target: Target,
    precision: str,
    case: Case,
    limit: float,
) -> str:
    """Export again, checking after each pass. Only a failed export pays for this."""
    model = captured.clone()

    def check(culprit: str) -> None:
        if agreement.disagreement(emulator.session(model).infer(case.feeds), case.expected, limit):
            raise _Diverged(culprit)

    journal_start = camera_inputs(task).name if task else ""
    as_captured = (
        "The graph differs from the model as captured, before any fold. Is the model random, or "
        "does it keep state between calls?"
    )
    try:
        if task is None:
            check("")
        rewrite(model, task, target, "fp32", check)
    except _Diverged as diverged:
        if str(diverged) in ("", journal_start):
            return as_captured
        return (
            f"It first diverged in the pass '{diverged}'. If the model subtracts nearly equal "
            "values, raise --tolerance; otherwise please report this."
        )
    if precision == "fp32":
        return "The graph is right, so this runtime computes it differently. Try another --target."
    half = model.clone()
    Journal(half).apply(to_half(target))
    layer = first_diverging_layer(model, half, case.feeds, limit) or "its outputs"
    remedy = "Use --precision fp32, rescale" if "fp32" in target.precisions else "Rescale"
    return f"In FP16 it first diverged at {layer}. {remedy} that layer, or raise --tolerance."
