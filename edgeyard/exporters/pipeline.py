"""Export: capture, fold, lower, set the precision, verify, compile, bundle."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

import edgeyard
from edgeyard import bundle as bundles
from edgeyard import targets
from edgeyard.bundle import GRAPH, Bundle
from edgeyard.errors import InputError, VerificationError, needs_extra, some
from edgeyard.exporters.cases import gather_cases
from edgeyard.exporters.compiling import Job, compile_step
from edgeyard.exporters.onnx_source import onnx_source
from edgeyard.exporters.rewriting import blame, keep_outputs, rewrite
from edgeyard.exporters.source import Request, Source
from edgeyard.manifest import UNTRAINED, Check, Manifest, TensorSpec, Verification
from edgeyard.passes.nodes import dims
from edgeyard.runtimes.agreement import LIMITS
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.runner import open_backend
from edgeyard.tasks.samples import Extras
from edgeyard.verification.compare import Case, Mismatch, compare

log = logging.getLogger("edgeyard")
PathLike = str | os.PathLike[str]
_TOOLS = ("torch", "timm", "onnx", "onnx_ir", "onnxscript", "onnxsim", "onnxruntime")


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
    size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    fit: str | None = None,
    interpolation: str | None = None,
    classes: Sequence[str] | None = None,
    data: PathLike | None = None,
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
        frame={name: value for name, value in frame.items() if value is not None},
    )
    extras = Extras(Path(horizon) if horizon else None, intrinsics)
    step = compile_step(chosen)
    with bundles.staging(Path(out)) as folder:
        log.info("Loading the model")
        source = keep_outputs(_open_source(model, request), outputs)
        cases = gather_cases(source, Path(data) if data else None, extras, verify_samples)
        log.info("Capturing the graph")
        captured = source.capture()
        log.info("Folding and lowering")
        journal = rewrite(captured.clone(), source.task, chosen, precision)
        _save(journal.model, folder / GRAPH, source.origin.untrained)
        bundles.write_probe(folder, cases[0].feeds, cases[0].expected)
        manifest = _describe(journal.model, source, cases[0], chosen.name, precision, limit)
        staged = bundles.seal(folder, manifest)
        log.info("Verifying")
        try:
            check = _verify(staged, cases, limit, emulate=not chosen.on_host)
        except Mismatch as mismatch:
            log.info("Looking for the cause")
            cause = blame(captured, source.task, chosen, precision, mismatch.case, limit)
            raise VerificationError(f"{mismatch} {cause}") from None
        compiled = step(Job(staged, journal.model, chosen, cases))
        accuracy = (
            "the task's accuracy against labels" if data else "the task's accuracy (no --data)"
        )
        verification = Verification(
            checks=(check, *compiled.checks),
            user_samples=len(cases) - 1,
            compiled=compiled.notes,
            not_checked=(*compiled.not_checked, accuracy),
        )
        results = {
            "passes": tuple(journal.records),
            "near_misses": tuple(journal.near_misses()),
            "verification": verification,
            "target_facts": compiled.facts,
        }
        final = bundles.seal(folder, staged.manifest.model_copy(update=results))
    return replace(final, path=Path(out))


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
        from edgeyard.exporters.capture import torch_source
    return torch_source(model, request)


def _save(model: ir.Model, path: Path, untrained: bool) -> None:
    model.metadata_props.clear()
    model.metadata_props.update({"edgeyard.untrained": UNTRAINED} if untrained else {})
    model.producer_name, model.producer_version = "edgeyard", edgeyard.__version__
    model.doc_string = model.graph.doc_string = None
    for graph in (model.graph, *model.graph.subgraphs()):
        graph.metadata_props.clear()
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False).values()
        for part in (*graph, *values):
            part.metadata_props.clear()
            part.doc_string = None
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _describe(
    model: ir.Model, source: Source, probe: Case, target: str, precision: str, limit: float
) -> Manifest:
    def spec(value: ir.Value, tensors: bundles.Tensors) -> TensorSpec:
        name = value.name or ""
        shape = dims(value) if value.shape is not None else tensors[name].shape
        dtype, returned_as = tensors[name].dtype.name, source.returned_as.get(name)
        return TensorSpec(name=name, shape=shape, dtype=dtype, returned_as=returned_as)

    return Manifest(
        model=source.origin,
        target=target,
        precision=precision,
        opset=model.graph.opset_imports[""],
        tolerance=limit,
        inputs=tuple(spec(value, probe.feeds) for value in model.graph.inputs),
        outputs=tuple(spec(value, probe.expected) for value in model.graph.outputs),
        task=source.task,
        tools={
            name: str(sys.modules[name].__version__)
            for name in ("edgeyard", *_TOOLS)
            if name in sys.modules
        },
    )


def _verify(staged: Bundle, cases: Sequence[Case], limit: float, emulate: bool) -> Check:
    backend = open_backend(staged, Settings(cache=False), emulate)
    try:
        return compare(
            backend.infer, cases, limit, "emulated" if emulate else "executed", backend.description
        )
    finally:
        backend.close()
