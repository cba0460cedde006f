"""onnxruntime on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from edgeyard.runtimes.target import SESSION, Int8Rules, Target

if TYPE_CHECKING:
    from edgeyard.bundle import Bundle
    from edgeyard.runtimes.backend import Backend, Settings


class OnnxRuntime(Target):
    """The default target, which the base install runs."""

    def open_backend(self, bundle: Bundle, settings: Settings) -> Backend:
        from edgeyard.targets.onnxruntime.backend import open_backend

        return open_backend(bundle, settings)

    def doctor_checks(self) -> Mapping[str, Callable[[], str | None]]:
        from edgeyard.reports.doctor import require, require_export

        return {
            "export for onnxruntime": require_export,
            "run on onnxruntime": lambda: require("export", "onnxruntime"),
        }


TARGET = OnnxRuntime(
    "onnxruntime",
    opset=SESSION.opset,
    precisions=("fp32", "int8"),
    on_host=True,
    int8=Int8Rules(
        signed=("uint8", 128), quantised_results=True, channels_last=True, saturating_pairs=True
    ),
    lacks=SESSION.lacks,
    domains=SESSION.domains,
    has_profiler=True,
)
