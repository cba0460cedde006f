"""`edgeyard train`: the data's split, the trainer and its checkpoints."""

import logging
import os
import pkgutil
import warnings
from collections.abc import Mapping, Sequence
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
from edgeyard.errors import InputError, first_line, format_list
from edgeyard.models.vocabulary import tokenizer_file
from edgeyard.runtimes.backend import usable_cores
from edgeyard.storage import PathLike
from edgeyard.tasks import frame_task
from edgeyard.tasks.base import FrameTask
from edgeyard.training.batches import Examples, collate
from edgeyard.training.initial_model import create_initial_model
from edgeyard.training.learner import OPTIMIZERS, Learner
from edgeyard.training.saving import AtomicCheckpointIO, BestCheckpoint, FolderLock

log = logging.getLogger("edgeyard")
BEST, LAST = "best", "last"
VALIDATION_SHARE = 0.1
_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train(
    model: PathLike,
    *,
    data: PathLike,
    out: PathLike,
    val_data: PathLike | None = None,
    weights: PathLike | None = None,
    pretrained: str = "all",
    freeze: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    size: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    bit_depth: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    precision: str = "fp32",
    accelerator: str = "auto",
    devices: int = 1,
    nodes: int = 1,
    workers: int | None = None,
    resume: bool = False,
    seed: int = 0,
) -> Path | None:
    """Train a model, and return its best checkpoint. Processes after the first return None.

    The keywords are the options of `edgeyard train`.
    """
    out, overrides = Path(out), {"epochs": epochs, "batch_size": batch_size, "lr": lr}
    if not all(0 < n < 1e6 for n in (*overrides.values(), devices, nodes) if n is not None):
        raise InputError("Give --epochs, --batch-size, --lr, --devices and --nodes above zero.")
    if precision not in _PRECISIONS or optimizer not in (None, *OPTIMIZERS):
        raise InputError(
            f"--precision takes {format_list(_PRECISIONS)}; --optimizer {format_list(OPTIMIZERS)}."
        )
    last = _last_checkpoint(out, resume)
    lightning.seed_everything(seed, workers=True, verbose=False)
    network, record = create_initial_model(
        os.fspath(model),
        os.fspath(weights) if weights else None,
        "none" if resume else pretrained,
        options or {},
        size,
        classes,
        Path(tokenizer) if tokenizer else None,
    )
    assert record.task is not None
    task = frame_task(record.task, lambda _: tokenizer_file(None, record.tokenizer))
    objective = pkgutil.resolve_name(task.objective)(task.spec)
    given: dict[str, Any] = {k: v for k, v in (overrides | {"optimizer": optimizer}).items() if v}
    plan = replace(objective.schedule, **given)
    reading = DataOptions(bit_depth=bit_depth)
    training, validation = _split(Path(data), Path(val_data) if val_data else None, task, reading)
    if len(training) < 2 * devices * nodes:  # BatchNorm needs two samples
        raise InputError(f"{data} leaves {len(training)} samples to train on. Add more.")
    log.info(
        "Training on %d of %s, validating on %d",
        *(len(training), training.samples.description, len(validation)),
    )
    batch = min(plan.batch_size, len(training) // (devices * nodes))
    workers = min(8, usable_cores() // devices - 2) if workers is None else workers
    loading = {"batch_size": batch, "num_workers": max(0, workers), "collate_fn": collate}
    watch = {"monitor": "validation_loss"}
    saving: dict[str, Any] = {"dirpath": out, "enable_version_counter": False}
    lock = ExitStack()
    callbacks = [
        # Another run may have finished there while this one read its data.
        FolderLock(out, lock, lambda: _last_checkpoint(out, resume)),
        BestCheckpoint(filename=BEST, save_weights_only=True, **saving, **watch),
        ModelCheckpoint(filename=LAST, **saving),
        *([EarlyStopping(patience=plan.patience, **watch)] if plan.patience else []),
    ]
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        trainer = lightning.Trainer(
            accelerator=accelerator,
            devices=devices,
            num_nodes=nodes,
            strategy="ddp_find_unused_parameters_true" if devices * nodes > 1 else "auto",
            precision=_PRECISIONS[precision],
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
                Learner(network, objective, plan, record, freeze),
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


def _split(
    data: Path, val_data: Path | None, task: FrameTask, reading: DataOptions
) -> tuple[Examples, Examples]:
    """The training and validation sets: by --val-data, the data's own splits, or its last tenth."""
    samples = Samples(data, task, reading, "train")
    apart = val_data or (data if is_synthetic(data) else None)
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
