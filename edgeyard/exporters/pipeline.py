"""Export: capture, fold, lower, set the precision, verify, compile, bundle."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from edgeyard import bundle as bundles
from edgeyard.bundle import Bundle
from edgeyard.data.options import DataOptions
from edgeyard.errors import InputError, VerificationError, format_list, needs_extra
from edgeyard.exporters.compiling import Compiled, CompileJob
from edgeyard.exporters.reference.cases import users_cases, with_probe
from edgeyard.exporters.rewriting import Recipe, Rewriting, blame, keep_outputs
from edgeyard.exporters.search.precisions import set_precision
from edgeyard.exporters.sources.onnx_source import onnx_source
from edgeyard.exporters.sources.own_task import with_task
from edgeyard.exporters.sources.source import Request, Source
from edgeyard.exporters.wish import Wish
from edgeyard.exporters.writing import stage
from edgeyard.manifest import Check, TensorSpec, Verification
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.registry import get_target
from edgeyard.runtimes.runner import open_backend
from edgeyard.runtimes.target import Target
from edgeyard.storage import PathLike
from edgeyard.tasks.metrics.agreement import LIMITS
from edgeyard.verification.budget import Budget
from edgeyard.verification.compare import Case, Mismatch, compare
from edgeyard.verification.shares import parse_share
from edgeyard.verification.tolerances import excluding_dead

log = logging.getLogger("edgeyard")


def run(asked: SimpleNamespace) -> Bundle:
    """`asked` holds the arguments of `edgeyard.export`."""
    target = get_target(asked.target).configured(**asked.target_options)
    wish, request, step = _wish(asked, target), _request(asked, target), target.compile
    with bundles.staging(Path(asked.out)) as folder:
        log.info("Loading the model")
        source = keep_outputs(_open_source(asked.model, request), asked.outputs)
        if asked.task and not source.task:
            source = with_task(source, request)
        _check_against_source(wish, source)
        cases = users_cases(source, wish.data, wish.extras, asked.verify_samples)
        spec = source.task.spec if source.task else None
        recipe = Recipe(spec, _static(source, asked.static_inputs), target)
        job = _verified(folder, source, recipe, cases, wish)
        final = _compiled(job, step(job), wish)
    return replace(final, path=Path(asked.out))


def _wish(asked: SimpleNamespace, target: Target) -> Wish:
    if (asked.tolerance is not None and not 0 < asked.tolerance < 1) or asked.verify_samples < 1:
        raise InputError("Give --tolerance between 0 and 1, and --verify-samples of 1 or more.")
    return Wish(
        target,
        asked.precision or target.precisions[0],
        _path(asked.data),
        _path(asked.eval_data),
        DataOptions.parse(
            **{name: getattr(asked, name, None) for name in DataOptions.model_fields}
        ),
        Budget.parse(asked.max_drop, asked.max_lost, asked.guard),
        asked.tolerance,
        parse_share(asked.float_share, "--float-share"),
        may_resize_quickly=asked.precision == "auto" and not asked.interpolation,
    )


def _check_against_source(wish: Wish, source: Source) -> None:
    if source.task:
        wish.budget.check_names(source.task)
    if source.keeps_int8 and (
        wish.float_share or wish.budget not in (Budget(), Budget(lifted=True))
    ):
        raise InputError(
            "The file is already quantised, so there is no FP32 to measure a budget by. "
            "Export the FP32 model, or leave the budget out."
        )
    if wish.precision == "int8" and not wish.data and not source.keeps_int8:
        raise InputError("INT8 is calibrated on your frames. Give them to --data.")


def _request(asked: SimpleNamespace, target: Target) -> Request:
    frame = ("size", "mean", "std", "colour", "fit", "interpolation")
    may_keep_int8 = "int8" in target.precisions and asked.precision in (None, "int8", "auto")
    return Request(
        task=asked.task,
        head=asked.head,
        int8=target.int8 if may_keep_int8 else None,
        layout=target.image_layout,
        example_inputs=asked.example_inputs,
        inputs=[_input_spec(name, shape) for name, shape in (asked.inputs or {}).items()],
        weights=os.fspath(asked.weights) if asked.weights else None,
        weights_key=asked.weights_key,
        ema=asked.ema,
        untrained=asked.untrained,
        options=asked.options or {},
        classes=asked.classes,
        tokenizer=_path(asked.tokenizer),
        min_score=asked.min_score,
        frame={name: getattr(asked, name) for name in frame if getattr(asked, name) is not None},
    )


def _verified(
    folder: Path, source: Source, recipe: Recipe, cases: Sequence[Case], wish: Wish
) -> CompileJob:
    log.info("Capturing the graph")
    captured = source.capture()
    rewriting = Rewriting(captured, recipe)
    log.info("Making the probe")
    cases = with_probe(source, rewriting.model, cases)
    log.info("Folding and lowering")
    rewritten, limit = rewriting.run(), wish.tolerance or LIMITS["fp32"]
    staged, per_frame = stage(folder, source, rewritten, cases, limit)
    log.info("Verifying")
    try:
        if wish.precision != "fp32" and not source.keeps_int8:
            bundle, model, per_frame = set_precision(wish, staged, rewritten.model, per_frame)
            return CompileJob(bundle, model, wish.target, per_frame)
        checks = (_verify(staged, per_frame, emulate=not wish.target.on_host),)
    except Mismatch as mismatch:
        log.info("Looking for the cause")
        case = next(case for case in cases if case.name == mismatch.case.name)
        raise VerificationError(f"{mismatch} {blame(captured, recipe, case, limit)}") from None
    manifest = staged.manifest.model_copy(update={"verification": Verification(checks=checks)})
    return CompileJob(replace(staged, manifest=manifest), rewritten.model, wish.target, per_frame)


def _compiled(job: CompileJob, compiled: Compiled, wish: Wish) -> Bundle:
    manifest = job.bundle.manifest
    found, unknown = manifest.verification, list(compiled.not_checked)
    if not found.accuracy or found.accuracy.against != "labels":
        unknown.append("the task's accuracy " + ("against labels" if wish.data else "(no --data)"))
    if manifest.precision != "fp32" and wish.data and not found.accuracy:
        reason = "no samples were held out" if manifest.attempts else "the file was quantised"
        unknown.append(f"the budget, since {reason}")
    unknown += found.not_checked
    if silent := excluding_dead(job.cases[0], manifest.tolerance, manifest.precision)[1]:
        unknown.append(f"{format_list(silent)} on a device, since the probe leaves that near zero")
    verification = Verification(
        checks=(*found.checks, *compiled.checks),
        user_samples=len(job.cases) - 1,
        accuracy=found.accuracy,
        compiled=compiled.notes,
        not_checked=tuple(unknown),
    )
    results = {"verification": verification, "target_facts": manifest.target_facts | compiled.facts}
    return bundles.seal(job.bundle.path, manifest.model_copy(update=results))


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def _static(source: Source, asked: Sequence[str] | None) -> Sequence[str]:
    prompt = source.task.static_inputs if source.task else ()
    if asked is None:
        return prompt
    names = [part for name in asked for part in (prompt if name == "prompt" and prompt else [name])]
    if unknown := set(names) - set(source.examples):
        raise InputError(
            f"The model has no input {format_list(unknown)}. It has "
            f"{format_list(source.examples, 9)}."
        )
    return list(dict.fromkeys(names))


def _input_spec(name: str, shape: Sequence[Any]) -> TensorSpec:
    """A shape may end with its type, as in (1, 50, "int64")."""
    *sizes, dtype = shape if shape and isinstance(shape[-1], str) else (*shape, "float32")
    return TensorSpec.model_validate({"name": name, "shape": sizes, "dtype": dtype})


def _open_source(model: Any, request: Request) -> Source:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if path.suffix.lower() == ".pt2":
            raise InputError(
                f"Loading {path} could run code. Give FILE.py:callable or an .onnx file."
            )
        if path.suffix.lower() == ".onnx":
            return onnx_source(path, request)
    with needs_extra("export"):
        from edgeyard.exporters.sources.pytorch.torch_source import torch_source
    return torch_source(model, request)


def _verify(staged: Bundle, cases: Sequence[Case], emulate: bool) -> Check:
    with closing(open_backend(staged, Settings(cache=False), emulate)) as backend:
        limit, by = staged.manifest.tolerance, backend.description
        return compare(backend.infer, cases, limit, "emulated" if emulate else "executed", by)
