"""What this machine can do, and the step that mends each gap."""

import ctypes
import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from edgeyard.benchmarks import machine, sysfs
from edgeyard.benchmarks.power.meter import Meter, MeterError
from edgeyard.benchmarks.power.sensors import JetsonRails, Nvml, Rapl
from edgeyard.errors import PrerequisiteError
from edgeyard.remote.agent import cuda_major
from edgeyard.targets.tensorrt import cuda
from edgeyard.targets.tensorrt.backend import import_tensorrt

_MOVIDIUS = "03e7"
_UDEV_STEP = (
    f"""echo 'SUBSYSTEM=="usb", ATTRS{{idVendor}}=="{_MOVIDIUS}", MODE="0666"' | sudo tee """
    "/etc/udev/rules.d/80-movidius.rules && sudo udevadm control --reload-rules && "
    "sudo udevadm trigger"
)
_EXPORT_MODULES = ("torch", "torchvision", "timm", "transformers", "onnxscript", "onnxsim")


@dataclass(frozen=True)
class Finding:
    ability: str
    works: bool
    detail: str
    step: str | None = None


class _Gap(Exception):
    """What is missing, and the step that mends it."""


def _require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise _Gap(f"{missing[0]} is not installed", f"pip install '.[{extra}]'")


def _export(extra: str = "export", *modules: str) -> str:
    _require("export", *_EXPORT_MODULES)
    _require(extra, *modules)
    return ""


def _export_tensorrt() -> str:
    _export()
    if find_spec("tensorrt") or find_spec("tensorrt_rtx_bindings"):
        return ""
    return "with no trial build, which the 'tensorrt-check' extra adds"


def _export_oak() -> str:
    _export("oak", "libusb_package")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise _Gap("the MyriadX compiler is for x86-64 Linux", "export there, and copy the bundle")
    return ""


def _run_tensorrt() -> str:
    on_jetson = machine.jetson_release() is not None
    try:
        version = import_tensorrt().__version__
    except PrerequisiteError:
        if not on_jetson:
            step = "on a Jetson, use --host; with a desktop GPU, pip install tensorrt"
        elif sysfs.find("usr/lib/python3*/dist-packages/tensorrt"):
            step = "/usr/bin/python3 -m venv --system-site-packages venv && venv/bin/pip install ."
            raise _Gap(f"{sys.executable} does not see JetPack's TensorRT", step) from None
        else:
            step = "sudo apt install nvidia-jetpack"
        raise _Gap("TensorRT is not installed", step) from None
    try:
        return f"TensorRT {version} on {cuda.open_gpu().name}"
    except PrerequisiteError as error:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise _Gap("there is no NVIDIA driver", "install the GPU's driver") from None
        step = f"pip install 'cuda-bindings=={cuda_major() or 12}.*'"
        raise _Gap(str(error).partition(". ")[0], step) from None


def _run_oak() -> str:
    _require("oak", "depthai")
    # Read from the kernel: depthai's own search would broadcast on the network.
    vendors = sysfs.find("sys/bus/usb/devices/*/idVendor")
    ports = [path.parent for path in vendors if sysfs.text(path) == _MOVIDIUS]
    if not ports:
        raise _Gap("no OAK is on USB", "plug one in, or give a PoE model's address as --device")
    for port in ports:
        bus, number = (sysfs.number(port / name) or 0 for name in ("busnum", "devnum"))
        if not os.access(sysfs.ROOT / f"dev/bus/usb/{bus:03}/{number:03}", os.R_OK | os.W_OK):
            raise _Gap(f"this user may not open the OAK on USB port {port.name}", _UDEV_STEP)
    return f"on USB port {', '.join(port.name for port in ports)}"


def _ssh() -> str:
    if not shutil.which("ssh"):
        raise _Gap("ssh is not installed", "sudo apt install openssh-client")
    return ""


def _meter(kind: type[Meter]) -> str:
    try:
        return kind().description
    except MeterError as reason:
        problem, _, step = str(reason).partition(". Run: ")
        raise _Gap(problem, step or None) from None


_CHECKS: dict[str, Callable[[], str | None]] = {
    "export for onnxruntime": _export,
    "export for openvino": lambda: _export("openvino", "openvino"),
    "export for tensorrt": _export_tensorrt,
    "export for oak": _export_oak,
    "run on onnxruntime": lambda: _require("export", "onnxruntime"),
    "run on openvino": lambda: _require("openvino", "openvino"),
    "run on tensorrt": _run_tensorrt,
    "run on oak": _run_oak,
    "run with --emulate": lambda: _require("emulate", "onnx_ir"),
    "run with --host": _ssh,
    "train": lambda: _export("train", "lightning"),
    "power: Jetson rails": lambda: _meter(JetsonRails),
    "power: NVML": lambda: _meter(Nvml),
    "power: RAPL": lambda: _meter(Rapl),
}


def examine() -> Iterator[Finding]:
    for ability, check in _CHECKS.items():
        try:
            yield Finding(ability, True, check() or "")
        except _Gap as gap:
            yield Finding(ability, False, *gap.args)
    if machine.jetson_release() and not machine.environment().clocks_pinned:
        yield Finding("steady timing", False, "the clocks follow the load", "sudo jetson_clocks")
