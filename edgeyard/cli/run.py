"""The commands that execute a bundle."""

from pathlib import Path
from typing import Annotated

import typer

import edgeyard
from edgeyard.cli import arguments
from edgeyard.cli.arguments import option
from edgeyard.errors import InputError

CAMERA = "camera"
Dla = Annotated[int | None, option("A Jetson's DLA core, with the GPU for what it lacks.", "N")]
Device = Annotated[
    str | None, option("An OAK's id, USB port or IP address. Default: the first free one.", "ID")
]


def run(
    bundle: arguments.BundlePath,
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="An image, a folder, a video or a data set's YAML; .npz files for a model with "
            "no task; or `camera` for an OAK's own.",
        ),
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="Where answers go.")],
    prompt: arguments.Prompt = None,
    radar: arguments.Radar = None,
    horizon: arguments.Horizon = None,
    intrinsics: arguments.IntrinsicsText = None,
    bit_depth: arguments.BitDepth = None,
    threads: arguments.Threads = None,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Compute on the CPU, rounding as the target does.")
    ] = False,
    mods: Annotated[
        bool, typer.Option("--mods", help="Also write the masks as the MODS evaluator reads them.")
    ] = False,
    frames: Annotated[
        int | None, typer.Option(min=1, help="How many from the camera. Default: until Ctrl-C.")
    ] = None,
    dla: Dla = None,
    device: Device = None,
) -> None:
    """Write a bundle's masks, overlays or predictions for your frames."""
    from edgeyard.cli import tables
    from edgeyard.data.options import DataOptions
    from edgeyard.data.samples import Samples
    from edgeyard.runtimes.apply import apply
    from edgeyard.runtimes.backend import Settings
    from edgeyard.runtimes.camera_samples import CameraSamples
    from edgeyard.runtimes.runner import Runner
    from edgeyard.storage import printable
    from edgeyard.tasks import task_for

    live = source == CAMERA
    if frames and not live:
        raise InputError(f"--frames is for the camera, and INPUT is {source}. Leave it out.")
    camera = arguments.numbers(intrinsics, 4, "--intrinsics")
    extras = DataOptions(
        horizon=horizon, intrinsics=camera, radar=radar, prompt=prompt, bit_depth=bit_depth
    )
    opened = edgeyard.Bundle.open(bundle)
    task = task_for(opened)
    samples = CameraSamples(task, extras, frames) if live else Samples(Path(source), task, extras)
    settings = Settings(threads, options={"dla": dla, "device": device, "camera": live})
    with Runner(opened, settings, emulate, task) as runner:
        if isinstance(samples, CameraSamples):
            samples.frames = runner.frames()
        count = apply(runner, samples, out, emulate, mods, tables.progress)
        wrote = f"Wrote the answers for {count} of {source} to {out}"
        print(f"{printable(wrote)}, by {runner.backend.description}")
    tables.warn_if_untrained(opened.manifest.model)


def build(bundle: arguments.BundlePath, dla: Dla = None) -> None:
    """Build a TensorRT bundle's engine for this GPU, and check it against the probe."""
    from edgeyard.cli import tables
    from edgeyard.runtimes import runner
    from edgeyard.runtimes.backend import Settings

    opened = edgeyard.Bundle.open(bundle)
    print(runner.build(opened, Settings(options={"dla": dla})))
    tables.warn_if_untrained(opened.manifest.model)


def bench(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Several take turns.")],
    threads: arguments.Threads = None,
    seconds: Annotated[float, typer.Option(help="Time for each bundle, in each mode.")] = 5.0,
    runs: Annotated[int | None, option("Frames for each, in place of --seconds.", "N")] = None,
    frame_size: Annotated[
        str | None, option("Your camera's. Default: the model's size.", "HxW")
    ] = None,
    fps: Annotated[
        float | None, option("Also run at this rate, for missed frames and power.", "X")
    ] = None,
    score: Annotated[
        list[float] | None, option("Each bundle's accuracy, like 70.0, for mEPT. Repeatable.", "X")
    ] = None,
    meter_command: Annotated[
        str | None, option("A program that keeps printing watts, one a line.", "COMMAND")
    ] = None,
    meter_port: Annotated[str | None, option("A serial port that does so.", "PORT[@BAUD]")] = None,
    dla: Dla = None,
    device: Device = None,
    latency_only: Annotated[
        bool, option("Skip throughput, power and memory.", None, "--latency-only")
    ] = False,
    json: Annotated[Path | None, option("Save the raw samples and the machine.", "FILE")] = None,
) -> None:
    """Measure latency, throughput, power and memory, from frame in to answer out."""
    from edgeyard.benchmarks import result_files
    from edgeyard.cli import bench_table

    result_files.require_writable([json], bundles)
    report = edgeyard.bench(
        *bundles,
        threads=threads,
        seconds=seconds,
        runs=runs,
        frame_size=arguments.frame_size(frame_size),
        fps=fps,
        scores=score or (),
        meter_command=meter_command,
        meter_port=meter_port,
        dla=dla,
        device=device,
        latency_only=latency_only,
    )
    bench_table.print_report(report)
    if json:
        report.save(json)


COMMANDS = {"run": run, "build": build, "bench": bench}
