"""`edgeyard export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import edgeyard
from edgeyard.cli import arguments
from edgeyard.errors import InputError


def _option(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A built-in name, timm/NAME, FILE.py:callable, package.module:callable, an .onnx "
            "file, or a checkpoint that records its model.",
        ),
    ],
    out: Annotated[Path, _option("The bundle to write.", "BUNDLE", "-o", "--out")],
    target: Annotated[
        str, _option("onnxruntime (default), openvino, tensorrt or oak.", "T")
    ] = "onnxruntime",
    precision: Annotated[
        str | None, _option("fp32 or fp16. Default: fp32 on CPUs, else fp16.", "P")
    ] = None,
    weights: Annotated[
        str | None,
        _option(
            "A checkpoint; 'published' for the authors'; 'own' if the callable loads them.",
            "FILE|URL",
        ),
    ] = None,
    untrained: Annotated[
        bool, _option("Export random weights, marked as such.", None, "--untrained")
    ] = False,
    ema: Annotated[
        bool, _option("Take EMA weights where the checkpoint has them (default).")
    ] = True,
    weights_key: Annotated[
        str | None, _option("Which of a checkpoint's several models.", "KEY")
    ] = None,
    settings: Annotated[
        list[str] | None, _option("A model option. Repeatable.", "OPTION=VALUE", "--set")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        _option(
            "An input of your own model, as x:1x3x224x224 or ids:1x50:int64. Repeatable.",
            "NAME:SHAPE",
            "--input",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None, _option("Keep only this output. Repeatable.", "NAME", "--output")
    ] = None,
    static_inputs: Annotated[
        list[str] | None,
        _option(
            "An input that seldom changes: compute from it once. Repeatable.",
            "NAME",
            "--static-input",
        ),
    ] = None,
    tokenizer: Annotated[
        Path | None, _option("Grounding: a tokenizer.json. Default: BERT's, from the hub.", "FILE")
    ] = None,
    min_score: Annotated[
        float | None, _option("Grounding: the least score of a box. Default: 0.3.", "X")
    ] = None,
    size: Annotated[str | None, _option("The network's input size.", "HxW")] = None,
    mean: Annotated[
        str | None, _option("The training mean, of RGB scaled to 0..1.", "R,G,B")
    ] = None,
    std: Annotated[str | None, _option("The training deviation, likewise.", "R,G,B")] = None,
    classes: Annotated[
        str | None, _option("Class names: a,b,c or a file of one a line.", "NAMES")
    ] = None,
    fit: Annotated[str | None, _option("stretch, letterbox or crop.", "HOW")] = None,
    interpolation: Annotated[
        str | None, _option("nearest, linear, area, pillow-bilinear or pillow-bicubic.", "HOW")
    ] = None,
    data: Annotated[
        Path | None, _option("Your frames or .npz samples, to verify on.", "DIR")
    ] = None,
    prompt: arguments.Prompt = None,
    radar: arguments.Radar = None,
    horizon: arguments.Horizon = None,
    intrinsics: arguments.IntrinsicsText = None,
    verify_samples: Annotated[
        int, _option("How many of them, evenly spread. Default: 8.", "N")
    ] = 8,
    tolerance: Annotated[
        float | None,
        _option("Relative L2 error allowed. Default: 1e-4 in fp32, 1e-2 in fp16.", "X"),
    ] = None,
    jetpack: Annotated[
        str | None, _option("tensorrt: 6.0 (default), 6.1, 6.2 or 7.2.", "V")
    ] = None,
    shaves: Annotated[int | None, _option("oak: SHAVE cores. Default: 6.", "N")] = None,
    compiler: Annotated[
        str | None,
        _option("oak: offline (default), or blobconverter, which uploads the model.", "NAME"),
    ] = None,
    compiler_url: Annotated[
        str | None, _option("oak: your own blobconverter server.", "URL")
    ] = None,
    timeout: Annotated[
        int | None, _option("oak: the compiler's time limit. Default: 900.", "SECONDS")
    ] = None,
    explain: Annotated[
        bool, _option("List each fold that nearly applied, and why not.", None, "--explain")
    ] = False,
) -> None:
    """Fold, verify and compile a model into a bundle.

    \b
    edgeyard export ewasr_resnet18_imu --weights weights.pth --target oak -o ewasr-oak
    edgeyard export net.py:build --weights best.ckpt --input x:1x3x224x224 -o net
    """
    from edgeyard.cli import tables

    options = {
        "options": arguments.settings(settings or []),
        "inputs": dict(map(_input, inputs or [])),
        "size": arguments.frame_size(size),
        "mean": arguments.numbers(mean, 3, "--mean"),
        "std": arguments.numbers(std, 3, "--std"),
        "classes": arguments.class_names(classes),
        "intrinsics": arguments.numbers(intrinsics, 4, "--intrinsics"),
    }
    bundle = edgeyard.export(
        model,
        out=out,
        target=target,
        precision=precision,
        weights=weights,
        weights_key=weights_key,
        ema=ema,
        untrained=untrained,
        outputs=outputs or (),
        fit=fit,
        interpolation=interpolation,
        data=data,
        prompt=prompt,
        radar=radar,
        horizon=horizon,
        static_inputs=static_inputs,
        tokenizer=tokenizer,
        min_score=min_score,
        verify_samples=verify_samples,
        tolerance=tolerance,
        jetpack=jetpack,
        shaves=shaves,
        compiler=compiler,
        compiler_url=compiler_url,
        timeout=timeout,
        **options,
    )
    tables.print_bundle(bundle, explain)


def _input(text: str) -> tuple[str, tuple[Any, ...]]:
    name, _, last = text.rpartition(":")
    dtype: tuple[str, ...] = ()
    if last[:1].isalpha():
        (name, _, last), dtype = name.rpartition(":"), (last,)
    if not name:
        raise InputError(f"--input takes NAME:SHAPE, like x:1x3x224x224, not '{text}'.")
    return name, (*arguments.shape(last), *dtype)
