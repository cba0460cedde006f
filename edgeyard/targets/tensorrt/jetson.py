"""What a Jetson says about itself: its release, its power mode and its CUDA."""

import re
from collections.abc import Iterable
from typing import Any

from edgeyard.benchmarks import machine, sysfs
from edgeyard.errors import PrerequisiteError


def release() -> str | None:
    """The Jetson Linux release, such as R36.4.3. None on any other machine."""
    found = re.search(r"(R\d+) .*REVISION: ([\d.]+)", sysfs.text("etc/nv_tegra_release") or "")
    return f"{found[1]}.{found[2]}" if found else None


def clocks_pinned() -> bool | None:
    """Whether jetson_clocks is in force. Some releases name the GPU's clock after the chip."""
    return machine.clocks_pinned("ga10b")


def board_facts() -> dict[str, Any]:
    """The fields of a result's `Environment` that only a Jetson has."""
    facts = {"jetson_release": release(), "power_mode": _power_mode()}
    return facts | {"clocks_pinned": clocks_pinned()} if any(facts.values()) else {}


def _power_mode() -> str | None:
    status = re.search(r"pmode:(\d+)", sysfs.text("var/lib/nvpmodel/status") or "")
    if status is None:
        return None
    mode, listing = int(status[1]), sysfs.text("etc/nvpmodel.conf") or ""
    named = re.search(rf"^<\s*POWER_MODEL\s+ID={mode}\s+NAME=([^\s>]+)", listing, re.MULTILINE)
    return named[1] if named else f"mode {mode}"


def requirements(runtimes: Iterable[str]) -> list[str]:
    """The cuda-bindings that suits the newest of these libcudart.so.* files."""
    if not (majors := re.findall(r"libcudart\.so\.(\d+)", " ".join(runtimes))):
        raise PrerequisiteError(
            "The board has no CUDA in /usr/local/cuda. On a Jetson, run: sudo apt install "
            "nvidia-jetpack"
        )
    return [f"cuda-bindings=={max(map(int, majors))}.*"]
