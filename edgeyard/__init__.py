"""From a training checkpoint to a verified, measured artifact for a Jetson Orin or an OAK-D."""

import importlib
import os
from typing import Any

from edgeyard.errors import EdgeyardError, InputError, VerificationError, needs_extra

__version__ = "0.1.0"

# These libraries report usage to their makers unless told not to before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DEPTHAI_TELEMETRY", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Imported on first use, so that a board never loads PyTorch and `--help` stays instant.
_LAZY = {
    "Bundle": "edgeyard.bundle",
    "Runner": "edgeyard.runtimes.runner",
    "bench": "edgeyard.benchmarks.timing",
    "create_model": "edgeyard.models.catalog",
    "export": "edgeyard.exporters.pipeline",
    "fold": "edgeyard.passes.folding",
    "horizon_mask": "edgeyard.tasks.horizon",
    "load": "edgeyard.runtimes.runner",
}

__all__ = ["EdgeyardError", "InputError", "VerificationError", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'edgeyard' has no attribute {name!r}")
    with needs_extra("export"):
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
