"""OpenVINO on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from edgeyard.runtimes.target import Int8Rules, Target, operator_set

if TYPE_CHECKING:
    from edgeyard.bundle import Bundle
    from edgeyard.runtimes.backend import Backend, Settings


class OpenVino(Target):
    """OpenVINO's CPU plugin, which compiles the graph as it loads."""

    def why_unavailable(self, precision: str) -> str | None:
        from edgeyard.targets.openvino.backend import has_bf16

        return "this CPU has no bf16" if precision == "bf16" and not has_bf16() else None

    def open_backend(self, bundle: Bundle, settings: Settings) -> Backend:
        from edgeyard.targets.openvino.backend import OpenVinoBackend, ProfiledBackend

        return (ProfiledBackend if settings.profile else OpenVinoBackend)(bundle, settings)

    def doctor_checks(self) -> Mapping[str, Callable[[], str | None]]:
        from edgeyard.reports.doctor import require, require_export

        return {
            "export for openvino": lambda: require_export("openvino", "openvino"),
            "run on openvino": lambda: require("openvino", "openvino"),
        }


TARGET = OpenVino(
    "openvino",
    opset=20,
    precisions=("fp32", "bf16", "int8"),
    on_host=True,
    # Its CPU plugin computes a Concat of signed bytes wrongly.
    int8=Int8Rules(
        signed=("uint8", 128), channels_last=True, saturating_pairs=True, floats=("fp32", "bf16")
    ),
    lacks=operator_set("Det Resize:antialias GridSample:5-D"),
    has_profiler=True,
)
