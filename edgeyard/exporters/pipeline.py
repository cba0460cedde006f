"""Export: capture, fold, lower, set the precision, verify, compile, bundle."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeyard import bundle as bundles
from edgeyard import targets
from edgeyard.bundle import Bundle
from edgeyard.errors import InputError, VerificationError, needs_extra, some
from edgeyard.exporters.cases import gather_cases
from edgeyard.exporters.compiling import Job, compile_step
from edgeyard.exporters.onnx_source import onnx_source
from edgeyard.exporters.rewriting import Recipe, Rewriting, blame, keep_outputs
from edgeyard.exporters.source import Request, Source
from edgeyard.exporters.staging import stage
from edgeyard.manifest import Check, TensorSpec, Verification
from edgeyard.runtimes.agreement import LIMITS
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.runner import open_backend
from edgeyard.tasks.samples import Extras
from edgeyard.verification.compare import Case, Mismatch, compare

log = logging.getLogger("edgeyard")
PathLike = str | os.PathLike[str]


def export(
    model: Any,
    example_inputs: Any = None,
    *,
    out: PathLike,
    target: str = "onnxruntime",
    precision: str | None = None,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    ema: bool = True,
    untrained: bool = False,
    options: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] = (),
    static_inputs: Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    min_score: float | None = None,
    size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    fit: str | None = None,
    interpolation: str | None = None,
    classes: Sequence[str] | None = None,
    data: PathLike | None = None,
    prompt: str | None = None,
    radar: PathLike | None = None,
    horizon: PathLike | None = None,
    intrinsics: Sequence[float] | None = None,
    verify_samples: int = 8,
    tolerance: float | None = None,
    **target_options: int | str | None,
) -> Bundle:
    """Turn a module, a model's name or an `.onnx` file into a verified bundle at `out`.

    The keywords are the options of `edgeyard export`. A failure leaves `out` as it was.
    """
    chosen = targets.describe(target, **target_options)
    precision = precision or chosen.precisions[0]
    if precision not in chosen.precisions:
        raise InputError(f"The {target} target takes {some(chosen.precisions)}, not {precision}.")
    limit = LIMITS[precision] if tolerance is None else tolerance
    if not 0 < limit < 1 or verify_samples < 1:
        raise InputError("Give --tolerance between 0 and 1, and --verify-samples of 1 or more.")
    frame = {"size": size, "mean": mean, "std": std, "fit": fit, "interpolation": interpolation}
    request = Request(
        layout=chosen.image_layout,
        example_inputs=example_inputs,
        inputs=[_input_spec(name, shape) for name, shape in (inputs or {}).items()],
        weights=os.fspath(weights) if weights else None,
        weights_key=weights_key,
        ema=ema,
        untrained=untrained,
        options=options or {},
        classes=classes,
        tokenizer=_path(tokenizer),
        min_score=min_score,
        frame={name: value for name, value in frame.items() if value is not None},
    )
    extras = Extras(_path(horizon), intrinsics, _path(radar), prompt)
    step = compile_step(chosen)
    with bundles.staging(Path(out)) as folder:
        log.info("Loading the model")
        source = keep_outputs(_open_source(model, request), outputs)
        recipe = Recipe(
            source.task.spec if source.task else None,
            _static(source, static_inputs),
            chosen,
            precision,
        )
        cases = gather_cases(source, _path(data), extras, verify_samples)
        log.info("Capturing the graph")
        captured = source.capture()
        log.info("Folding and lowering")
        rewritten = Rewriting(captured, recipe).run()
        staged, per_frame = stage(folder, source, rewritten, cases, limit)
        log.info("Verifying")
        try:
            check = _verify(staged, per_frame, emulate=not chosen.on_host)
        except Mismatch as mismatch:
            log.info("Looking for the cause")
            case = next(case for case in cases if case.name == mismatch.case.name)
            raise VerificationError(f"{mismatch} {blame(captured, recipe, case, limit)}") from None
        compiled = step(Job(staged, rewritten.model, chosen, per_frame))
        accuracy = "the task's accuracy " + ("against labels" if data else "(no --data)")
        verification = Verification(
            checks=(check, *compiled.checks),
            user_samples=len(cases) - 1,
            compiled=compiled.notes,
            not_checked=(*compiled.not_checked, accuracy),
        )
        results = {"verification": verification, "target_facts": compiled.facts}
        final = bundles.seal(folder, staged.manifest.model_copy(update=results))
    return replace(final, path=Path(out))


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def _static(source: Source, asked: Sequence[str] | None) -> Sequence[str]:
    prompt = source.task.static_inputs if source.task else ()
    if asked is None:
        return prompt
    names = [part for name in asked for part in (prompt if name == "prompt" and prompt else [name])]
    if unknown := set(names) - set(source.examples):
        raise InputError(
            f"The model has no input {some(unknown)}. It has {some(source.examples, 9)}."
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
        from edgeyard.exporters.capture.torch_source import torch_source
    return torch_source(model, request)


def _verify(staged: Bundle, cases: Sequence[Case], emulate: bool) -> Check:
    with closing(open_backend(staged, Settings(cache=False), emulate)) as backend:
        limit, by = staged.manifest.tolerance, backend.description
        return compare(backend.infer, cases, limit, "emulated" if emulate else "executed", by)
