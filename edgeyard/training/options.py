"""The options of `edgeyard train`. They need no PyTorch, so `--help` stays quick."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from edgeyard.data.options import DataOptions
from edgeyard.models.options import ModelOptions
from edgeyard.options import Names, option

_Count = Annotated[int, Field(gt=0, lt=10**6)]


class TrainOptions(ModelOptions):
    """How to train. Those that are None take the value in the task's paper."""

    val_data: Path | None = option("Data to validate on. Default: the last tenth of --data.", "DIR")
    bit_depth: int | None = DataOptions.model_fields["bit_depth"]  # type: ignore[assignment]
    pretrained: Literal["all", "image", "none"] = option(
        "Which encoders start pretrained: all (default), image or none.", "WHICH", "all"
    )
    freeze: Names = option(
        "A part not to train, like backbone. Repeatable.", "PART", (), repeatable=True
    )
    epochs: _Count | None = option("The number of epochs. Default: the paper's.", "N")
    batch_size: _Count | None = option("The batch on each device. Default: the paper's.", "N")
    optimizer: Literal["rmsprop", "sgd", "adamw"] | None = option(
        "rmsprop, sgd or adamw. Default: the paper's.", "NAME"
    )
    lr: float | None = option("The learning rate. Default: the paper's.", "X", gt=0, lt=10**6)
    precision: Literal["fp32", "bf16", "fp16"] = option(
        "fp32 (default), or mixed precision in bf16 or fp16.", "NAME", "fp32"
    )
    accelerator: str = option("auto (default), cpu or gpu.", "KIND", "auto")
    devices: _Count = option("GPUs or CPU processes on each machine. Default: 1.", "N", 1)
    nodes: _Count = option("The number of machines. Default: 1.", "N", 1)
    workers: int | None = option("The processes that read data, for each device.", "N")
    resume: bool = option("Continue from last.ckpt in -o.", default=False)
    seed: int = option("The random seed. Default: 0.", "N", 0, ge=0, le=2**31)
