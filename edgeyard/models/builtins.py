"""The built-in models, as data, so that listing them needs no PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from edgeyard.manifest import FrameSpec, TaskSpec

_EWASR = "https://github.com/tersekmatija/eWaSR/releases/download/0.1.0"
_WASR = "https://github.com/lojzezust/WaSR/releases/download/weights"


@dataclass(frozen=True)
class Builtin:
    """A built-in model. `network` is its class as "module:name"; `published` its weights' URL."""

    summary: str
    network: str
    task: TaskSpec
    # The network's arguments that the model's name decides. The others are the user's options.
    fixed: Mapping[str, object] = field(default_factory=dict)
    published: str | None = None
    defaults: Mapping[str, object] = field(default_factory=dict)


def _maritime(horizon: bool) -> TaskSpec:
    return TaskSpec(
        kind="segmentation",
        frame=FrameSpec(size=(384, 512)),
        classes=("obstacle", "water", "sky"),
        horizon=horizon,
    )


def _ewasr(imu: bool, published: str) -> Builtin:
    network = "edgeyard.models.ewasr:EWaSR"
    return Builtin("eWaSR", network, _maritime(imu), {"imu": imu}, f"{_EWASR}/{published}")


def _wasr(depth: int, imu: bool, published: str | None = None) -> Builtin:
    fixed = {"imu": imu, "depth": depth}
    address = published and f"{_WASR}/{published}"
    return Builtin("WaSR", "edgeyard.models.wasr:WaSR", _maritime(imu), fixed, address)


def _nanomvg(summary: str, **defaults: object) -> Builtin:
    frame = FrameSpec(size=(640, 640), fit="letterbox")
    task = TaskSpec(kind="grounding", frame=frame, radar=True, tokens=50)
    return Builtin(summary, "edgeyard.models.nanomvg.network:NanoMVG", task, defaults=defaults)


BUILTINS = {
    "ewasr_resnet18": _ewasr(False, "ewasr_resnet18.pth"),
    "ewasr_resnet18_imu": _ewasr(True, "ewasr_resnet18_imu.pth"),
    "wasr_resnet18_imu": Builtin("WaSR-Light", "edgeyard.models.wasr:WaSRLight", _maritime(True)),
    "wasr_resnet50": _wasr(50, False),
    "wasr_resnet50_imu": _wasr(50, True),
    "wasr_resnet101": _wasr(101, False, "wasr_rn101.pth"),
    "wasr_resnet101_imu": _wasr(101, True, "wasr_rn101_imu.pth"),
    "nanomvg_s": _nanomvg("NanoMVG-S"),
    "nanomvg_b": _nanomvg(
        "NanoMVG-B", backbone="timm/swin_base_patch4_window7_224", text_encoder="bert"
    ),
}
