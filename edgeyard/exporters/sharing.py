"""Doing once the work that several bundles of one export have in common."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from edgeyard.exporters.config import ExportConfig

Result = TypeVar("Result")


class SharedWork:
    """The latest result of each step, for the bundles of one source model.

    One result a step keeps memory near that of a single export. No bundle may change a result.
    """

    def __init__(self, folder: Path | None = None) -> None:
        # For results that wait on disk. None where there is one bundle, which has its own.
        self.folder = folder
        self._latest: dict[str, tuple[object, Any]] = {}

    def get(self, step: str, settings: object, compute: Callable[[], Result]) -> Result:
        """The step's last result if its `settings` were equal to these, and otherwise a new one."""
        if step not in self._latest or self._latest[step][0] != settings:
            self._latest.pop(step, None)
            self._latest[step] = settings, compute()
        return self._latest[step][1]

    def clear(self) -> None:
        """Forget every result."""
        self._latest.clear()


def sharing_groups(configs: Mapping[str, ExportConfig]) -> list[list[str]]:
    """The bundles of each source model, ordered so that those with most in common are adjacent."""
    sources = [config.source for config in configs.values()]

    def settings(name: str) -> list[str]:
        config = configs[name]
        parts = config.data, config.target.image_layout, config.static_inputs, config.target.opset
        return [*map(str, parts), config.target.name]

    groups: dict[int, list[str]] = {}
    for name, config in configs.items():
        groups.setdefault(sources.index(config.source), []).append(name)
    return [sorted(names, key=settings) for names in groups.values()]
