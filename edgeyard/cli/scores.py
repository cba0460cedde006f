"""`edgeyard train` and `edgeyard eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import edgeyard
from edgeyard.cli import arguments
from edgeyard.cli.arguments import argument, option
from edgeyard.cli.options import with_options
from edgeyard.data.options import DataOptions
from edgeyard.training.options import TrainOptions

if TYPE_CHECKING:
    from edgeyard.benchmarks.scoring.evaluate import Evaluation

Data = Annotated[Path, option("A data set, or synthetic[:COUNT] for generated scenes.", "DIR")]


@with_options(TrainOptions)
def train(
    model: Annotated[str, argument("A built-in name, timm/NAME or a checkpoint.", "MODEL")],
    data: Data,
    out: Annotated[Path, option("The folder for best.ckpt and last.ckpt.", "DIR", "-o", "--out")],
    **options: Any,
) -> None:
    """Train a model, and write a checkpoint that `export` takes with no further options."""
    if best := edgeyard.train(model, data=data, out=out, **options):
        print(f"Wrote {best}. Score it with `edgeyard eval`, or deploy it with `edgeyard export`.")


@with_options(DataOptions)
def evaluate(
    models: Annotated[
        list[Path], argument("The models to score, on the same samples.", "BUNDLE|CHECKPOINT...")
    ],
    data: Data,
    danger_zone: Annotated[
        Path | None, option("A mask that is non-zero where obstacles are close.", "FILE")
    ] = None,
    threads: arguments.Threads = None,
    emulate: arguments.Emulate = False,
    json: arguments.JsonFile = None,
    **data_options: Any,
) -> None:
    """Score bundles or checkpoints: on labels, or else by agreement with the first in FP32."""
    from edgeyard.benchmarks.result_files import require_writable
    from edgeyard.cli import tables
    from edgeyard.data.data_sets import files_of

    paths = data, *DataOptions.parse(**data_options).data_paths
    read = (place for path in paths for place in files_of(path))
    require_writable([json], [*models, danger_zone, *read])
    evaluation = edgeyard.evaluate(
        *models,
        data=data,
        threads=threads,
        emulate=emulate,
        danger_zone=danger_zone,
        progress=tables.progress,
        **data_options,
    )
    _print_evaluation(evaluation)
    if json:
        evaluation.save(json)


def _print_evaluation(evaluation: "Evaluation") -> None:
    from edgeyard.benchmarks.scoring.evaluate import format_score
    from edgeyard.cli import tables

    results = evaluation.results
    objects = f" with {results[0].objects} objects" if results[0].objects else ""
    samples = f"{results[0].frames} samples of {evaluation.data}{objects}"
    print(f"{samples}, against {evaluation.against}")
    rows = [("run by", *(each.runtime for each in results))]
    rows += [("precision", *(each.precision + " (emulated)" * each.emulated for each in results))]
    for name in dict.fromkeys(name for each in results for name in each.scores):
        scores = (each.scores.get(name) for each in results)
        rows.append((name, *("-" if x is None else format_score(x, name) for x in scores)))
    if any(each.objects_lost is not None for each in results):
        lost = ("-" if each.objects_lost is None else str(each.objects_lost) for each in results)
        rows.append(("objects lost against FP32", *lost))
    tables.print_table(rows, ("", *(each.name for each in results)), text_columns=1)
    if untrained := [each.model for each in results if each.model.untrained]:
        tables.warn_if_untrained(untrained[0])


COMMANDS = {"train": train, "eval": evaluate}
