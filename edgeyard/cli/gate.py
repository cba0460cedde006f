"""The commands that compare, profile and report."""

from pathlib import Path
from typing import Annotated

import typer

import edgeyard
from edgeyard.cli import arguments
from edgeyard.verification.shares import parse_share

_SIDE = "A bundle, or a file from `bench --json`."
Dla = Annotated[int | None, typer.Option(metavar="CORE", help="A Jetson's DLA core.")]
JsonFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Save the result as JSON.")]


def check(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help=_SIDE)],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help=_SIDE)],
    margin: Annotated[
        str, typer.Option(metavar="X%", help="How much slower the candidate may be.")
    ] = "5%",
    rounds: Annotated[int, typer.Option(help="After this many, it is inconclusive.")] = 40,
    threads: arguments.Threads = None,
    frame_size: Annotated[
        str | None, typer.Option(metavar="HxW", help="Your camera's. Default: the model's size.")
    ] = None,
    dla: Dla = None,
    device: Annotated[
        str | None, typer.Option(metavar="ID", help="An OAK's id or address.")
    ] = None,
    allow_different: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Let a stored result differ in runtime, hardware, power-mode, threads or "
            "frame-size. Repeatable.",
        ),
    ] = None,
    max_p99_ms: Annotated[float | None, typer.Option(help="A limit on p99 latency.")] = None,
    min_fps: Annotated[float | None, typer.Option(help="A limit on frames a second.")] = None,
    max_joules: Annotated[float | None, typer.Option(help="A limit on joules a frame.")] = None,
    min_accuracy: Annotated[
        str | None, typer.Option(metavar="X%", help="A limit on the candidate's score in --eval.")
    ] = None,
    evaluation: Annotated[
        Path | None, typer.Option("--eval", metavar="FILE", help="A file from `eval --json`.")
    ] = None,
    score: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which score. Default: the task's main one.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a job summary.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Save JUnit XML.")] = None,
    json: JsonFile = None,
) -> None:
    """Fail if a candidate is slower than its baseline, allowing for noise, or misses a limit."""
    from edgeyard.benchmarks import result_files
    from edgeyard.benchmarks.gate import ci_formats, verdict_text
    from edgeyard.benchmarks.gate.check import LARGEST_MARGIN
    from edgeyard.cli import tables

    result_files.require_writable([markdown, junit, json], [baseline, candidate, evaluation])
    verdict = edgeyard.check(
        baseline,
        candidate,
        parse_share(margin, "--margin", LARGEST_MARGIN),
        threads=threads,
        frame_size=arguments.frame_size(frame_size),
        dla=dla,
        device=device,
        rounds=rounds,
        allow_different=allow_different or (),
        max_p99_ms=max_p99_ms,
        min_fps=min_fps,
        max_joules=max_joules,
        min_accuracy=None if min_accuracy is None else parse_share(min_accuracy, "--min-accuracy"),
        evaluation=evaluation,
        score=score,
    )
    for table in verdict_text.tables(verdict):
        tables.print_table(table.rows, table.header, table.text_columns)
        print()
    print(*verdict_text.notes(verdict), verdict_text.headline(verdict), sep="\n")
    if markdown:
        result_files.write(markdown, ci_formats.markdown(verdict))
    if junit:
        result_files.write(junit, ci_formats.junit(verdict))
    if json:
        verdict.save(json)
    raise typer.Exit(verdict.exit_status)


def profile(
    bundle: arguments.BundlePath,
    depth: Annotated[int, typer.Option(min=1, help="Levels of modules to tell apart.")] = 2,
    within: Annotated[
        str, typer.Option(metavar="MODULE", help="Show only this module, to --depth below it.")
    ] = "",
    threads: arguments.Threads = None,
    runs: Annotated[
        int | None, typer.Option(help="Up to 100. Default: those of 2 seconds, and at least 5.")
    ] = None,
    dla: Dla = None,
    json: JsonFile = None,
) -> None:
    """Show time, MACs and parameters by PyTorch module."""
    from edgeyard.benchmarks import result_files
    from edgeyard.benchmarks.profile.records import joined
    from edgeyard.benchmarks.profile.table import columns, label
    from edgeyard.cli import tables

    result_files.require_writable([json], [bundle])
    made = edgeyard.profile(bundle, threads, runs, dla=dla)
    blocks = made.blocks(depth, within)
    total = joined("Total", blocks)
    cells = columns(total)
    print(f"{made.bundle}: {made.method}")
    tables.warn_if_untrained(made.model)
    rows = (
        [label(block, blocks), *(cell(block) for cell in cells.values())]
        for block in (*blocks, total)
    )
    tables.print_table(rows, ("Block", *cells), text_columns=1)
    if json:
        made.save(json)


def report(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT.json...", help="Files from bench, eval, profile and check."),
    ],
    out: Annotated[
        Path,
        typer.Option("-o", "--out", metavar="FILE", help="A page, or a table if it ends in .csv."),
    ],
) -> None:
    """Write one self-contained HTML page, or a CSV file, from results."""
    print(f"Wrote {edgeyard.report(*results, out=out)}")


COMMANDS = {"profile": profile, "check": check, "report": report}
