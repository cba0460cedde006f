"""`edgeyard.export`. It imports little, so that a repeated export is answered at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from edgeyard.bundle import Bundle
from edgeyard.errors import needs_extra
from edgeyard.exporters import cache as reuse
from edgeyard.storage import PathLike


def export(
    model: Any,
    example_inputs: Any = None,
    *,
    out: PathLike,
    target: str = "onnxruntime",
    precision: str | None = None,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    ema: bool = True,
    untrained: bool = False,
    options: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] = (),
    static_inputs: Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    min_score: float | None = None,
    task: str | None = None,
    head: str | None = None,
    colour: str | None = None,
    size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    fit: str | None = None,
    interpolation: str | None = None,
    classes: Sequence[str] | None = None,
    data: PathLike | None = None,
    eval_data: PathLike | None = None,
    max_drop: float | str | None = None,
    max_lost: float | str | None = None,
    guard: Sequence[str] = (),
    float_share: float | str = 0,
    prompt: str | None = None,
    radar: PathLike | None = None,
    horizon: PathLike | None = None,
    intrinsics: Sequence[float] | None = None,
    bit_depth: int | None = None,
    verify_samples: int = 8,
    tolerance: float | None = None,
    cache: bool = True,
    **target_options: int | str | None,
) -> Bundle:
    """Turn a module, a model's name or an `.onnx` file into a verified bundle at `out`.

    The keywords are the options of `edgeyard export`. A failure leaves `out` as it was.
    """
    asked = SimpleNamespace(**locals())
    key = reuse.key_of(vars(asked)) if cache else None
    if key and (bundle := reuse.restore(key, Path(out))):
        return bundle
    with needs_extra("export"):
        from edgeyard.exporters.pipeline import run
    bundle = run(asked)
    if key and key == reuse.key_of(vars(asked)):  # nothing changed while it ran
        reuse.remember(key, bundle)
    return bundle
