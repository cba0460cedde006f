"""Export's options. The command line, the keywords, the project file and the cache key use these.

This module imports little, since `edgeyard --help` needs it.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, InstanceOf
from pydantic.fields import FieldInfo

from edgeyard.data.options import DataOptions
from edgeyard.errors import InputError, format_list
from edgeyard.manifest import FrameSpec, TaskSpec, TensorSpec
from edgeyard.options import Names, Options, Size, numbers, option, parse_shape
from edgeyard.runtimes import registry
from edgeyard.runtimes.target import Target

if TYPE_CHECKING:
    from edgeyard.verification.budget import Budget

DEFAULT_TARGET = "onnxruntime"
# Export splits the data itself.
NOT_FOR_EXPORT = ("split",)


def parse_setting(text: str) -> Any:
    """The value of a model's option: JSON where the text is that, and otherwise the text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _settings(given: Any) -> Any:
    if isinstance(given, Mapping):
        return given
    pairs = [text.partition("=") for text in _texts(given, "OPTION=VALUE")]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("write OPTION=VALUE")
    return _unique(((name, parse_setting(text)) for name, _, text in pairs), "--set")


def _inputs(given: Any) -> Any:
    if not isinstance(given, Mapping):
        given = _unique(map(_named_shape, _texts(given, "NAME:SHAPE")), "--input")
    specs = []
    for name, shape in given.items():
        if isinstance(shape, str):
            sizes, *typed = shape.split(":", 1)
            shape = (*parse_shape(sizes), *typed)
        if not isinstance(shape, Iterable):
            raise ValueError(f"give the shape of '{name}', like (1, 3, 224, 224)")
        shape = list(shape)
        dtype = shape.pop() if shape and str(shape[-1])[:1].islower() else "float32"
        specs.append({"name": name, "shape": shape, "dtype": dtype})
    return specs


def _named_shape(text: str) -> tuple[str, str]:
    """An input's own name may hold a colon."""
    parts = text.split(":")
    cut = -2 if parts[-1][:1].isalpha() else -1
    if not (name := ":".join(parts[:cut])):
        raise InputError(f"--input takes NAME:SHAPE, like x:1x3x224x224, not '{text}'.")
    return name, ":".join(parts[cut:])


def _texts(given: Any, form: str) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"give a mapping, or a list of {form}")
    return texts


def _unique(pairs: Iterable[tuple[str, Any]], flag: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives '{name}' twice. Give it once.")
    return found


def is_file_of_names(text: str, folder: Path = Path()) -> bool:
    """Whether the text of `--classes` is a path, and not the names themselves."""
    return "," not in text and bool(Path(text).suffix or (folder / text).is_file())


def _class_names(given: Any) -> Any:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and is_file_of_names(given)):
        try:
            names = Path(given).read_text(encoding="utf-8-sig").strip().splitlines()
        except UnicodeDecodeError:
            raise InputError(f"{given} is not UTF-8 text. Save it as that.") from None
        except OSError as error:
            raise InputError(
                f"{given} cannot be read: {error.strerror}. Check --classes."
            ) from None
    elif isinstance(given, str):
        names = given.split(",")
    elif isinstance(given, Mapping | set):
        raise ValueError("give the names as a list, in the order of the model's classes")
    else:
        return given
    if not names or not all(name.strip() for name in names):
        raise InputError(f"A class in '{given}' has no name. Name each one.")
    return [name.strip() for name in names]


def _text(given: Any) -> Any:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


_ClassNames = Annotated[tuple[str, ...], BeforeValidator(_class_names)]
_Colours = Annotated[tuple[float, float, float], numbers(3)]


class ProjectOptions(Options):
    """Which bundles an export writes, and where."""

    out: Path | None = None
    target: Names = option(
        f"One of {format_list(registry.registered(), 99)}. Default: {DEFAULT_TARGET}. Repeat it to "
        "write DIR/TARGET for each.",
        "NAME",
        (),
        repeatable=True,
    )
    config: Path | None = option(
        "A project file, like edgeyard.yaml. Options that are given here override it.", "FILE"
    )
    bundle: Names = option(
        "Write only this one of the file's bundles. Repeatable.", "NAME", (), repeatable=True
    )


class SourceOptions(Options):
    """The source model: its network, its weights, and how it takes its inputs."""

    model: Annotated[Any, BeforeValidator(_text)] = None
    example_inputs: Any = None
    weights: Annotated[str, BeforeValidator(_text)] | None = option(
        "A checkpoint; 'published' for the authors'; 'own' if the callable loads them.", "FILE|URL"
    )
    untrained: bool = option("Export random weights, and mark the bundle so.", default=False)
    ema: bool = option("Take the EMA weights if the checkpoint has them (default).", default=True)
    weights_key: str | None = option("The model to take from a checkpoint of several.", "KEY")
    options: Annotated[dict[str, Any], BeforeValidator(_settings)] = option(
        "An option of the model. Repeatable.", "OPTION=VALUE", {}, flag="--set", repeatable=True
    )
    inputs: Annotated[tuple[TensorSpec, ...], BeforeValidator(_inputs)] = option(
        "An input of your own model, as x:1x3x224x224 or ids:1x50:int64. Repeatable.",
        "NAME:SHAPE",
        (),
        flag="--input",
        repeatable=True,
    )
    outputs: Names = option(
        "Keep only this output. Repeatable.", "NAME", (), flag="--output", repeatable=True
    )
    task: str | None = option(
        "Make your own model take frames, for segmentation, classification, detection, or a task "
        "that another package registers.",
        "NAME",
    )
    head: str | None = option("The layout of a detector's output, if several fit.", "NAME")
    classes: _ClassNames | None = option("Class names: a,b,c, or a file of one a line.", "NAMES")
    min_score: float | None = option("The lowest score of a box to keep. Default: 0.3.", "X")
    tokenizer: Path | None = option("A tokenizer.json. Default: BERT's, from the hub.", "FILE")
    size: Size | None = option("The network's input size.", "HxW")
    mean: _Colours | None = option("The training mean, of pixels scaled to 0..1.", "A,B,C")
    std: _Colours | None = option("The training standard deviation, on that scale.", "A,B,C")
    colour: str | None = option("The channel order of training: rgb (default) or bgr.", "ORDER")
    fit: str | None = option("How a frame is fitted: stretch, letterbox or crop.", "HOW")
    interpolation: str | None = option(
        "How it is resized: nearest, linear, area, quick, pillow-bilinear or pillow-bicubic.", "HOW"
    )

    @property
    def frame(self) -> dict[str, Any]:
        """The fields of the model's `FrameSpec` that the user has set."""
        return {name: x for name, x in self if name in FrameSpec.model_fields and x is not None}


class BundleOptions(Options):
    """What is done with the source model, on any target."""

    precision: str | None = option(
        "fp32, fp16, bf16, int8 or auto. Default: fp32 on CPUs, and otherwise fp16.", "NAME"
    )
    static_inputs: Names | None = option(
        "An input that seldom changes, so that its part of the graph runs once. Repeatable.",
        "NAME",
        flag="--static-input",
        repeatable=True,
    )
    data: Path | None = option(
        "Your frames, data set or .npz samples, to verify and calibrate on.", "DIR"
    )
    eval_data: Path | None = option(
        "The samples to test the accuracy budget on. Default: half of --data.", "DIR"
    )
    max_drop: float | str | None = option(
        "The points of accuracy that may be lost. Default: 1, or 5% of error with no task.",
        "X|none",
    )
    max_lost: float | str | None = option(
        "The share of objects that may be lost. Default: 1%.", "X%"
    )
    guard: Names = option(
        "Hold this score of `eval` to --max-drop too. Repeatable.", "SCORE", (), repeatable=True
    )
    float_share: float | str = option(
        "Keep the layers most sensitive to INT8 in float, up to this share of the MACs.", "X%", "0"
    )
    verify_samples: int = option(
        "The number of --data samples to verify on. Default: 8.", "N", 8, ge=1
    )
    tolerance: float | None = option(
        "The relative L2 error allowed. Default: 1e-4 in fp32, and otherwise the budget decides.",
        "X",
        gt=0,
        lt=1,
    )
    cache: bool = option("Reuse the bundle of an unchanged export (default).", default=True)


class ExportConfig(BundleOptions):
    """Everything that decides one bundle."""

    source: SourceOptions
    data_options: DataOptions
    target: InstanceOf[Target]

    @classmethod
    def from_keywords(cls, target: Target, **given: Any) -> "ExportConfig":
        """Validate the keywords of `edgeyard.export`, as far as is possible without the model."""

        def take(model: type[Options]) -> dict[str, Any]:
            return {name: given.pop(name) for name in model.model_fields if name in given}

        config = cls.parse(
            source=SourceOptions.parse(**take(SourceOptions)),
            data_options=DataOptions.parse(**take(DataOptions)),
            **take(BundleOptions),
            target=target.configured(**given),
        )
        config._require_consistent()
        return config

    @property
    def budget(self) -> "Budget":
        """The accuracy that a lower precision may cost."""
        from edgeyard.verification.budget import Budget

        return Budget.parse(self.max_drop, self.max_lost, self.guard)

    @property
    def has_limits(self) -> bool:
        """Whether the user has set a limit on the loss of accuracy."""
        return any(x is not None for x in (self.budget.drop, self.budget.lost, *self.guard))

    @property
    def float_fraction(self) -> float:
        """`float_share`, from 0 to 1."""
        from edgeyard.verification.shares import parse_share

        return parse_share(self.float_share, "--float-share")

    def _require_consistent(self) -> None:
        from edgeyard.models.builtins import BUILTINS
        from edgeyard.tasks import own_model_task
        from edgeyard.tasks.settings import adjusted

        if self.source.model is None:
            raise InputError("Give the MODEL to export, or --config a file that has `model`.")
        adjusted(TaskSpec(kind="", frame=FrameSpec(size=(1, 1))), self.source.frame)
        if self.source.task not in (None, *(model.task.kind for model in BUILTINS.values())):
            own_model_task(self.source.task)
        if self.precision not in (None, *(offered := (*self.target.precisions, "auto"))):
            raise InputError(
                f"The {self.target.name} target takes {format_list(offered, 9)}, not "
                f"{self.precision}."
            )
        if (self.has_limits or self.eval_data) and not self.data:
            raise InputError("A budget is measured on your frames. Give them to --data.")
        if self.data and self.eval_data and self.data.resolve() == self.eval_data.resolve():
            raise InputError("--eval-data must hold other frames than --data. Or leave it out.")
        if self.float_fraction and self.precision not in ("int8", "auto"):
            raise InputError("--float-share is for INT8. Leave it out.")


def option_models() -> list[type[Options]]:
    """The models whose fields are a bundle's options, with those of every installed target."""
    return [SourceOptions, BundleOptions, DataOptions, *registry.export_options()]


def keywords() -> dict[str, FieldInfo]:
    """The options of a bundle, by their keywords."""
    fields = (field for model in option_models() for field in model.model_fields.items())
    return {name: field for name, field in fields if name not in NOT_FOR_EXPORT}
