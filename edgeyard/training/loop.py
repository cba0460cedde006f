"""`edgeyard train`: the data's split, the trainer and its checkpoints."""

import logging
import os
import pkgutil
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Samples
from edgeyard.data.synthetic import is_synthetic
from edgeyard.errors import InputError, first_line
from edgeyard.models.vocabulary import tokenizer_file
from edgeyard.runtimes.backend import usable_cores
from edgeyard.storage import PathLike
from edgeyard.tasks import frame_task
from edgeyard.tasks.base import FrameTask
from edgeyard.training.batches import Examples, collate
from edgeyard.training.initial_model import create_initial_model
from edgeyard.training.learner import Learner
from edgeyard.training.options import TrainOptions
from edgeyard.training.saving import AtomicCheckpointIO, BestCheckpoint, FolderLock

log = logging.getLogger("edgeyard")
BEST, LAST = "best", "last"
VALIDATION_SHARE = 0.1
_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train(model: PathLike, *, data: PathLike, out: PathLike, **keywords: Any) -> Path | None:
    """Train a model, and return its best checkpoint. Processes after the first return None.

    The keywords are the options of `edgeyard train`, which `TrainOptions` declares.
    """
    out, options = Path(out), TrainOptions.parse(**keywords)
    last = _last_checkpoint(out, options.resume)
    lightning.seed_everything(options.seed, workers=True, verbose=False)
    network, record = create_initial_model(os.fspath(model), options)
    assert record.task is not None
    task = frame_task(record.task, lambda _: tokenizer_file(None, record.tokenizer))
    objective = pkgutil.resolve_name(task.objective)(task.spec)
    given = options.model_dump(include=set(vars(objective.schedule)), exclude_none=True)
    plan, processes = replace(objective.schedule, **given), options.devices * options.nodes
    training, validation = _split(Path(data), task, options)
    if len(training) < 2 * processes:  # BatchNorm needs two samples
        raise InputError(f"{data} leaves {len(training)} samples to train on. Add more.")
    log.info(
        "Training on %d of %s, validating on %d",
        *(len(training), training.samples.description, len(validation)),
    )
    batch = min(plan.batch_size, len(training) // processes)
    spare = min(8, usable_cores() // options.devices - 2)
    workers = spare if options.workers is None else options.workers
    loading = {"batch_size": batch, "num_workers": max(0, workers), "collate_fn": collate}
    watch = {"monitor": "validation_loss"}
    saving: dict[str, Any] = {"dirpath": out, "enable_version_counter": False}
    lock = ExitStack()
    callbacks = [
        # Another run may have finished there while this one read its data.
        FolderLock(out, lock, lambda: _last_checkpoint(out, options.resume)),
        BestCheckpoint(filename=BEST, save_weights_only=True, **saving, **watch),
        ModelCheckpoint(filename=LAST, **saving),
        *([EarlyStopping(patience=plan.patience, **watch)] if plan.patience else []),
    ]
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        trainer = lightning.Trainer(
            accelerator=options.accelerator,
            devices=options.devices,
            num_nodes=options.nodes,
            strategy="ddp_find_unused_parameters_true" if processes > 1 else "auto",
            precision=_PRECISIONS[options.precision],
            max_epochs=plan.epochs,
            callbacks=callbacks,
            plugins=[AtomicCheckpointIO()],
            logger=CSVLogger(out, name="logs"),
            num_sanity_val_steps=0,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except (MisconfigurationException, ValueError) as error:
        raise InputError(f"Check --accelerator and --devices: {first_line(error, 2)}") from error
    with lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning|torch")  # about settings chosen here
        try:
            trainer.fit(
                Learner(network, objective, plan, record, options.freeze),
                DataLoader(training, shuffle=True, drop_last=True, **loading),
                DataLoader(validation, **loading),
                ckpt_path=last,
                weights_only=True,
            )
        except MisconfigurationException as error:
            raise InputError(f"{first_line(error)} Check --epochs.") from error
    return out / f"{BEST}.ckpt" if trainer.is_global_zero else None


def _last_checkpoint(out: Path, resume: bool) -> Path | None:
    last = out / f"{LAST}.ckpt"
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder. Choose another -o.")
    if resume and not last.is_file():
        raise InputError(f"{out} has no run to resume. Leave out --resume.")
    if not resume and (last.exists() or (out / f"{BEST}.ckpt").exists()):
        raise InputError(f"{out} holds an earlier run. Add --resume, or choose another -o.")
    return last if resume else None


def _split(data: Path, task: FrameTask, options: TrainOptions) -> tuple[Examples, Examples]:
    """The training and validation sets: by --val-data, the data's own splits, or its last tenth."""
    reading = DataOptions(bit_depth=options.bit_depth)
    samples = Samples(data, task, reading, "train")
    apart = options.val_data or (data if is_synthetic(data) else None)
    others = Samples(apart, task, reading, "validate") if apart else samples
    for each in (samples, others):
        if not each.labelled:
            raise InputError(f"{each.description} has no labels. docs/training.md has the layouts.")
    first, second = samples.in_split("train"), others.in_split("val")
    first = first or range(samples.count)
    if not second and apart:
        second = range(others.count)
    elif not second:
        cut = samples.frame_boundary(first, len(first) - max(1, int(VALIDATION_SHARE * len(first))))
        first, second = first[:cut], first[cut:]
    return Examples(samples, first, task, True), Examples(others, second, task, False)
