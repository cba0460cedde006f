"""Writing the report."""

from pathlib import Path

import jinja2

import edgeyard
from edgeyard.benchmarks import result_files
from edgeyard.benchmarks.gate import verdict_text
from edgeyard.benchmarks.profile.records import Block, Profile
from edgeyard.benchmarks.profile.table import columns
from edgeyard.benchmarks.scoring.evaluate import format_score
from edgeyard.errors import InputError
from edgeyard.manifest import UNTRAINED
from edgeyard.reports import charts
from edgeyard.reports.series import ResultSet, join_scores
from edgeyard.reports.spreadsheet import as_csv


def report(*results: result_files.PathLike, out: result_files.PathLike) -> Path:
    """Write files from bench, eval, profile and check as one page, or as a table to a `.csv`."""
    path = Path(out)
    write = {".html": _as_page, ".htm": _as_page, ".csv": as_csv}.get(path.suffix.lower())
    if write is None or not results:
        raise InputError("Give one or more result files, and an -o that ends in .html or .csv.")
    result_files.require_writable([path], map(Path, results))
    result_files.write(path, write(ResultSet(results)))
    return path


def _as_page(results: ResultSet) -> str:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.globals.update(charts=charts, verdict_text=verdict_text, columns=columns, parts=_parts)
    jinja.filters["as_score"] = format_score
    run_series, verdict_series = results.run_series, results.verdict_series
    trends = [charts.latency_trend(x, index) for index, x in enumerate(run_series) if len(x) > 1]
    runs = [series[-1] for series in run_series]
    scores, notes = join_scores(runs, results.evaluations)
    return jinja.get_template("page.html").render(
        version=edgeyard.__version__,
        untrained=UNTRAINED,
        environments=results.environments,
        runs=runs,
        scores=scores,
        notes_on_scores=notes,
        evaluations=list(results.evaluations.values()),
        verdicts=[series[-1] for series in verdict_series],
        profiles=results.latest_profiles,
        trends=trends + [charts.verdict_trend(x) for x in verdict_series if len(x) > 1],
    )


def _parts(profile: Profile, block: Block) -> list[Block]:
    """The block's children. Its own nodes are listed under its own name."""
    parts = profile.blocks(1, block.name)
    return parts if [part.name for part in parts] != [block.name] else []
