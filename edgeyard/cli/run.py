"""The commands that execute a bundle."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import edgeyard
from edgeyard.cli import arguments
from edgeyard.errors import InputError


def run(
    bundle: arguments.BundlePath,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="An image, a folder, a video or a data set's YAML; "
            ".npz files for a model with no task.",
        ),
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="Where answers go.")],
    prompt: arguments.Prompt = None,
    radar: arguments.Radar = None,
    horizon: arguments.Horizon = None,
    intrinsics: arguments.IntrinsicsText = None,
    threads: arguments.Threads = None,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Compute on the CPU, rounding as the target does.")
    ] = False,
) -> None:
    """Write a bundle's masks, overlays or predictions for your frames."""
    from edgeyard.cli import tables
    from edgeyard.runtimes.apply import apply
    from edgeyard.tasks import task_for
    from edgeyard.tasks.samples import Extras, Samples

    extras = Extras(horizon, arguments.numbers(intrinsics, 4, "--intrinsics"), radar, prompt)
    opened = edgeyard.Bundle.open(bundle)
    samples = Samples(source, task_for(opened), extras)
    with edgeyard.load(bundle, threads, emulate=emulate) as runner:
        count = sum(1 for _ in tables.progress(apply(runner, samples, out, emulate), samples.count))
        print(
            f"Wrote the answers for {count} of {source} to {out}, by {runner.backend.description}"
        )
    tables.warn_if_untrained(opened.manifest.model)
    if count < samples.count - 1:
        print(
            f"Only {count} of the {samples.count} frames that it lists were readable.",
            file=sys.stderr,
        )


def build(bundle: arguments.BundlePath) -> None:
    """Build a TensorRT bundle's engine for this GPU, and check it against the probe."""
    from edgeyard.cli import tables
    from edgeyard.runtimes.tensor_rt import build_ahead

    opened = edgeyard.Bundle.open(bundle)
    engine, description = build_ahead(opened)
    print(f"{engine} is ready for {description}")
    tables.warn_if_untrained(opened.manifest.model)


def bench(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Several take turns.")],
    threads: arguments.Threads = None,
    seconds: Annotated[float, typer.Option(help="Time for each bundle.")] = 5.0,
    runs: Annotated[
        int | None, typer.Option(help="Frames for each, in place of --seconds.")
    ] = None,
    frame_size: Annotated[
        str | None, typer.Option(metavar="HxW", help="Your camera's. Default: the model's size.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the raw samples and the environment.")
    ] = None,
) -> None:
    """Measure latency and FPS, from frame in to answer out."""
    from edgeyard.cli import tables

    if json and json.is_dir():
        raise InputError(f"{json} is a folder. Give --json a file's name.")
    size = arguments.frame_size(frame_size)
    report = edgeyard.bench(*bundles, threads=threads, seconds=seconds, runs=runs, frame_size=size)
    tables.print_report(report)
    if json:
        report.save(json)
