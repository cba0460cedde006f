"""`edgeyard train` and `edgeyard eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import edgeyard
from edgeyard.cli import arguments
from edgeyard.cli.arguments import option
from edgeyard.cli.options import with_options
from edgeyard.data.options import DataOptions

if TYPE_CHECKING:
    from edgeyard.benchmarks.scoring.evaluate import Evaluation

Data = Annotated[Path, option("A data set, or synthetic[:COUNT] for generated scenes.", "DIR")]


def train(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A built-in name, timm/NAME or a checkpoint.")
    ],
    data: Data,
    out: Annotated[Path, option("The folder for best.ckpt and last.ckpt.", "DIR", "-o", "--out")],
    val_data: Annotated[
        Path | None, option("The data to validate on. Default: the last tenth of --data.", "DIR")
    ] = None,
    weights: Annotated[str | None, option("Start from these weights.", "FILE|URL")] = None,
    pretrained: Annotated[
        str, option("Which encoders start pretrained: all (default), image or none.", "WHICH")
    ] = "all",
    freeze: Annotated[
        list[str] | None, option("A part not to train, like backbone. Repeatable.", "PART")
    ] = None,
    settings: arguments.Settings = None,
    size: arguments.Size = None,
    classes: arguments.Classes = None,
    tokenizer: arguments.Tokenizer = None,
    bit_depth: arguments.BitDepth = None,
    epochs: Annotated[
        int | None, option("The number of epochs. Default: the paper's.", "N")
    ] = None,
    batch_size: Annotated[
        int | None, option("Samples in a batch, on each device. Default: the paper's.", "N")
    ] = None,
    optimizer: Annotated[
        str | None, option("rmsprop, sgd or adamw. Default: the paper's.", "NAME")
    ] = None,
    lr: Annotated[float | None, option("The learning rate. Default: the paper's.", "X")] = None,
    precision: Annotated[str, option("fp32 (default), or mixed bf16 or fp16.", "P")] = "fp32",
    accelerator: Annotated[str, option("auto (default), cpu or gpu.", "KIND")] = "auto",
    devices: Annotated[int, option("GPUs or CPU processes on each machine. Default: 1.", "N")] = 1,
    nodes: Annotated[int, option("The number of machines. Default: 1.", "N")] = 1,
    workers: Annotated[
        int | None, option("Processes that read data, for each device.", "N")
    ] = None,
    resume: Annotated[bool, option("Continue from last.ckpt in -o.", None, "--resume")] = False,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**31, metavar="N", help="The seed for the weights and the samples' order."
        ),
    ] = 0,
) -> None:
    """Train a model, and write a checkpoint that `export` takes with no further options."""
    best = edgeyard.train(
        model,
        data=data,
        out=out,
        val_data=val_data,
        weights=weights,
        pretrained=pretrained,
        freeze=freeze or (),
        options=arguments.settings(settings or []),
        size=arguments.frame_size(size),
        classes=arguments.class_names(classes),
        tokenizer=tokenizer,
        bit_depth=bit_depth,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        precision=precision,
        accelerator=accelerator,
        devices=devices,
        nodes=nodes,
        workers=workers,
        resume=resume,
        seed=seed,
    )
    if best:
        print(f"Wrote {best}. Score it with `edgeyard eval`, or deploy it with `edgeyard export`.")


@with_options(DataOptions)
def evaluate(
    models: Annotated[
        list[Path],
        typer.Argument(
            metavar="BUNDLE|CHECKPOINT...", help="The models to score, on the same samples."
        ),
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
    print(
        f"{results[0].frames} samples of {evaluation.data}{objects}, against {evaluation.against}"
    )
    rows = [("run by", *(each.runtime for each in results))]
    rows += [("precision", *(each.precision + " (emulated)" * each.emulated for each in results))]
    for name in dict.fromkeys(name for each in results for name in each.scores):
        scores = (each.scores.get(name) for each in results)
        rows.append(
            (name, *("-" if score is None else format_score(score, name) for score in scores))
        )
    if any(each.objects_lost is not None for each in results):
        lost = ("-" if each.objects_lost is None else str(each.objects_lost) for each in results)
        rows.append(("objects lost against FP32", *lost))
    tables.print_table(rows, ("", *(each.name for each in results)), text_columns=1)
    if any(each.model.untrained for each in results):
        tables.warn_if_untrained(next(each.model for each in results if each.model.untrained))


COMMANDS = {"train": train, "eval": evaluate}
