"""`edgeyard export`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import edgeyard
from edgeyard.cli import arguments
from edgeyard.cli.arguments import option
from edgeyard.errors import InputError


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A built-in name, timm/NAME, FILE.py:callable, package.module:callable, an .onnx "
            "file, or a checkpoint that records its model.",
        ),
    ],
    out: Annotated[Path, option("The bundle to write.", "BUNDLE", "-o", "--out")],
    target: Annotated[
        list[str] | None,
        option("onnxruntime (default), openvino, tensorrt or oak. Several go to -o/T.", "T"),
    ] = None,
    precision: Annotated[
        str | None, option("fp32, fp16, bf16, int8 or auto. Default: fp32 on CPUs, else fp16.", "P")
    ] = None,
    weights: Annotated[
        str | None,
        option(
            "A checkpoint; 'published' for the authors'; 'own' if the callable loads them.",
            "FILE|URL",
        ),
    ] = None,
    untrained: Annotated[
        bool, option("Export random weights, marked as such.", None, "--untrained")
    ] = False,
    ema: Annotated[
        bool, option("Take EMA weights where the checkpoint has them (default).")
    ] = True,
    weights_key: Annotated[
        str | None, option("Which of a checkpoint's several models.", "KEY")
    ] = None,
    settings: arguments.Settings = None,
    inputs: Annotated[
        list[str] | None,
        option(
            "An input of your own model, as x:1x3x224x224 or ids:1x50:int64. Repeatable.",
            "NAME:SHAPE",
            "--input",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None, option("Keep only this output. Repeatable.", "NAME", "--output")
    ] = None,
    static_inputs: Annotated[
        list[str] | None,
        option(
            "An input that seldom changes: compute from it once. Repeatable.",
            "NAME",
            "--static-input",
        ),
    ] = None,
    tokenizer: arguments.Tokenizer = None,
    min_score: Annotated[
        float | None, option("The least score of a box. Default: 0.3.", "X")
    ] = None,
    task: Annotated[
        str | None,
        option("Make your own model take frames: segmentation, classification or detection.", "T"),
    ] = None,
    head: Annotated[
        str | None, option("detection: the output's layout, where its shape fits several.", "NAME")
    ] = None,
    colour: Annotated[
        str | None, option("The order it trained on: rgb (default), bgr.", "C")
    ] = None,
    size: arguments.Size = None,
    mean: Annotated[
        str | None, option("The training mean, of values scaled to 0..1.", "A,B,C")
    ] = None,
    std: Annotated[str | None, option("The training deviation, likewise.", "A,B,C")] = None,
    classes: arguments.Classes = None,
    fit: Annotated[str | None, option("stretch, letterbox or crop.", "HOW")] = None,
    interpolation: Annotated[
        str | None,
        option("nearest, linear, area, quick, pillow-bilinear or pillow-bicubic.", "HOW"),
    ] = None,
    data: Annotated[
        Path | None,
        option("Your frames, data set or .npz samples, to verify and calibrate on.", "DIR"),
    ] = None,
    eval_data: Annotated[
        Path | None, option("To test the budget on. Default: half of --data.", "DIR")
    ] = None,
    max_drop: Annotated[
        str | None,
        option("Points of score to give up. Default: 1, or 5% of error with no task.", "X|none"),
    ] = None,
    max_lost: Annotated[
        str | None, option("The share of objects that may be lost. Default: 1%.", "X")
    ] = None,
    guard: Annotated[
        list[str] | None, option("Bound this score of `eval` too. Repeatable.", "SCORE")
    ] = None,
    float_share: Annotated[
        str, option("int8: keep the most sensitive layers, up to this share of the MACs.", "X%")
    ] = "0",
    prompt: arguments.Prompt = None,
    radar: arguments.Radar = None,
    horizon: arguments.Horizon = None,
    intrinsics: arguments.IntrinsicsText = None,
    bit_depth: arguments.BitDepth = None,
    verify_samples: Annotated[int, option("How many of them, evenly spread. Default: 8.", "N")] = 8,
    tolerance: Annotated[
        float | None,
        option("Relative L2 error allowed. Default: 1e-4 in fp32, else the budget's.", "X"),
    ] = None,
    jetpack: Annotated[str | None, option("tensorrt: 6.0 (default), 6.1, 6.2 or 7.2.", "V")] = None,
    shaves: Annotated[int | None, option("oak: SHAVE cores. Default: 6.", "N")] = None,
    compiler: Annotated[
        str | None,
        option("oak: offline (default), or blobconverter, which uploads the model.", "NAME"),
    ] = None,
    compiler_url: Annotated[
        str | None, option("oak: your own blobconverter server.", "URL")
    ] = None,
    timeout: Annotated[
        int | None, option("oak: the compiler's time limit. Default: 900.", "SECONDS")
    ] = None,
    cache: Annotated[bool, option("Reuse the bundle of an unchanged export (default).")] = True,
    explain: Annotated[
        bool, option("List each fold that nearly applied, and why not.", None, "--explain")
    ] = False,
) -> None:
    """Fold, verify and compile a model into a bundle.

    \b
    edgeyard export ewasr_resnet18_imu --weights weights.pth --target oak -o ewasr-oak
    edgeyard export net.py:build --weights best.ckpt --input x:1x3x224x224 -o net
    """
    from edgeyard.cli import tables
    from edgeyard.runtimes.registry import get_target

    options = {
        "options": arguments.settings(settings or []),
        "inputs": arguments.unique(map(_input, inputs or []), "--input"),
        "size": arguments.frame_size(size),
        "mean": arguments.numbers(mean, 3, "--mean"),
        "std": arguments.numbers(std, 3, "--std"),
        "classes": arguments.class_names(classes),
        "intrinsics": arguments.numbers(intrinsics, 4, "--intrinsics"),
    }
    export_to = partial(
        edgeyard.export,
        model,
        precision=precision,
        weights=weights,
        weights_key=weights_key,
        ema=ema,
        untrained=untrained,
        outputs=outputs or (),
        task=task,
        head=head,
        colour=colour,
        guard=guard or (),
        bit_depth=bit_depth,
        fit=fit,
        interpolation=interpolation,
        data=data,
        eval_data=eval_data,
        max_drop=max_drop,
        max_lost=max_lost,
        float_share=float_share,
        prompt=prompt,
        radar=radar,
        horizon=horizon,
        static_inputs=static_inputs,
        tokenizer=tokenizer,
        min_score=min_score,
        verify_samples=verify_samples,
        tolerance=tolerance,
        cache=cache,
        **options,
    )
    names = list(dict.fromkeys(target or ["onnxruntime"]))
    own: dict[str, Any] = {"jetpack": jetpack, "shaves": shaves, "timeout": timeout}
    own |= {"compiler": compiler, "compiler_url": compiler_url}
    if len(names) == 1:
        return tables.print_bundle(export_to(out=out, target=names[0], **own), explain)
    taken = {name: get_target(name).export_options.model_fields.keys() for name in names}
    shared = {key: x for key, x in own.items() if not any(key in keys for keys in taken.values())}
    for name, keys in taken.items():
        given = shared | {key: own[key] for key in keys}
        tables.print_bundle(export_to(out=out / name, target=name, **given), explain)


def _input(text: str) -> tuple[str, tuple[Any, ...]]:
    name, _, last = text.rpartition(":")
    dtype: tuple[str, ...] = ()
    if last[:1].isalpha():
        (name, _, last), dtype = name.rpartition(":"), (last,)
    if not name:
        raise InputError(f"--input takes NAME:SHAPE, like x:1x3x224x224, not '{text}'.")
    return name, (*arguments.shape(last), *dtype)


COMMANDS = {"export": export}
