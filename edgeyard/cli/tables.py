"""Everything that the commands print."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Table

from edgeyard.errors import some
from edgeyard.manifest import UNTRAINED, Manifest, Origin, PassRecord

if TYPE_CHECKING:
    from edgeyard.benchmarks.results import Report
    from edgeyard.bundle import Bundle
    from edgeyard.models.builtins import Builtin

Item = TypeVar("Item")
_PROGRESS_LINE_S = 5


def _print_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), text_columns: int = 99
) -> None:
    table = Table(box=None, pad_edge=False, show_header=bool(header))
    rows = list(rows)
    for index in range(len(rows[0])):
        justify = "left" if index < text_columns else "right"
        table.add_column(header[index] if header else "", justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*row)
    # Names come from the user, so nothing is read as markup. A file or a pipe gets whole lines.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 10_000
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def progress(items: Iterable[Item], total: int) -> Iterator[Item]:
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, "Running", total or None, console=console, transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > _PROGRESS_LINE_S:
            logging.getLogger("edgeyard").info("%d of %d", done, total)
            last = time.monotonic()


def warn_if_untrained(model: Origin) -> None:
    if model.untrained:
        print(UNTRAINED)


def print_models(builtins: Mapping[str, "Builtin"]) -> None:
    rows = [
        (
            name,
            model.summary,
            model.task.kind,
            _size(model.task.frame.size),
            "yes" if model.published else "no",
        )
        for name, model in builtins.items()
    ]
    _print_table(rows, ("Name", "Network", "Task", "Size", "--weights published"))
    print("\nAlso: timm/NAME, FILE.py:callable, package.module:callable, FILE.onnx")


def print_bundle(bundle: "Bundle", explain: bool) -> None:
    manifest = bundle.manifest
    _print_table([("Bundle", str(bundle.path)), *_model_rows(manifest), *_target_rows(manifest)])
    if manifest.passes:
        print()
        header = ("Pass", "Rewrites", "Nodes", "MACs", "Parameters")
        _print_table(map(_pass_row, manifest.passes), header, text_columns=1)
    if explain:
        print()
        _print_near_misses(manifest)
    print()
    _print_table(_verification_rows(manifest))


def _size(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _model_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    model, task = manifest.model, manifest.task
    yield (
        "Model",
        " ".join([model.name, *(f"{name}={value}" for name, value in model.options.items())]),
    )
    if model.untrained:
        yield "Weights", UNTRAINED
    elif model.weights_sha256:
        ema = "EMA weights" if model.ema else "not EMA"
        yield "Weights", f"{model.weights} (sha256 {model.weights_sha256[:12]}, {ema})"
    else:
        yield "Weights", model.weights or "the callable's own"
    if task:
        frame = task.frame
        crop = f" {frame.crop_fraction}" if frame.crop_fraction != 1 else ""
        yield (
            "Frame",
            f"{_size(frame.size)}, {frame.fit}{crop}, {frame.interpolation}, {frame.layout}",
        )
        yield "Normalised by", f"mean {some(frame.mean)}; std {some(frame.std)}"
        if task.classes:
            yield "Classes", some(task.classes, 8)


def _target_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    yield "Target", f"{manifest.target}, {manifest.precision}, opset {manifest.opset}"
    yield "Graph inputs", some(manifest.inputs, 9)
    if manifest.static_inputs:
        yield "Computed once for", some(manifest.static_inputs, 9)
    yield "Graph outputs", some(manifest.outputs, 9)
    if manifest.target_facts:
        facts = (
            f"{name.removesuffix('_bytes')} {int(value) / 1e6:.1f} MB"
            if name.endswith("_bytes")
            else f"{name} {value}"
            for name, value in manifest.target_facts.items()
        )
        yield "Target facts", some(facts, 99)


def _short(count: int) -> str:
    unit, scale = next(
        ((u, s) for u, s in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if count >= s), ("", 1)
    )
    return f"{count / scale:.2f}{unit}" if unit else str(count)


def _pass_row(record: PassRecord) -> tuple[str, ...]:
    before, after = record.before, record.after
    return (
        record.name,
        str(record.rewrites),
        f"{before.nodes} -> {after.nodes}",
        f"{_short(before.macs)} -> {_short(after.macs)}",
        f"{_short(before.parameters)} -> {_short(after.parameters)}",
    )


def _print_near_misses(manifest: Manifest) -> None:
    modules: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for miss in manifest.near_misses:
        modules[miss.pass_name, miss.reason][miss.module] = None
    print("Near misses" if modules else "No near misses")
    for (name, reason), places in modules.items():
        print(f"  {name}: {reason}\n    in {some(places, len(places))}")


def _verification_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    verification = manifest.verification
    for check in verification.checks:
        errors = some((f"{name} {error:.1e}" for name, error in check.errors.items()), 9)
        samples = "the probe" + (f" and {check.samples - 1} of yours" if check.samples > 1 else "")
        yield (
            check.how.capitalize(),
            f"by {check.by} on {samples}: error {errors} (limit {check.limit:.0e})",
        )
    for note in verification.compiled:
        yield "Compiled", note
    yield "Not checked", "; ".join(verification.not_checked)


def print_report(report: "Report") -> None:
    from edgeyard.benchmarks.results import STATIC

    for result in report.results:
        threads = f", {result.threads} threads" if result.threads else ""
        frames = f"{_size(result.frame_size)} frames" if result.frame_size else "runs"
        count = len(result.samples_ms["inference"])
        print(f"{result.bundle}: {result.runtime}, {result.precision}{threads}, {count} {frames}")
        warn_if_untrained(result.model)
        rows = [
            (stage, *(f"{ms:.3f}" for ms in (latency.p50, latency.p90, latency.p99)))
            for stage, latency in result.latency_ms.items()
            if stage != STATIC
        ]
        _print_table(rows, ("Stage", "p50 ms", "p90 ms", "p99 ms"), text_columns=1)
        few = " (with under 100 samples, p99 is about the slowest one)" if count < 100 else ""
        print(f"{result.fps:.1f} FPS{few}")
        if static := result.latency_ms.get(STATIC):
            what = "prompt" if result.frame_size else "static input"
            print(f"A new {what} adds {static.p50:.3f} ms (p50), once")
        print()
