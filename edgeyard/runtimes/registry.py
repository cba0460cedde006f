"""Finding the targets, ours and other packages', through the entry points that name them."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TypeVar

from edgeyard.errors import InputError, PrerequisiteError, first_line, format_list
from edgeyard.options import Options
from edgeyard.runtimes.target import Target

GROUP = "edgeyard.targets"
# Parameters that the command line adds to a command after its options.
_RESERVED = {"context", "host"}
Answer = TypeVar("Answer")
_loaded: dict[str, Target] = {}


@cache
def registered() -> dict[str, list[EntryPoint]]:
    """The entry points by name, none of them loaded."""
    points = entry_points(group=GROUP)
    return {name: [x for x in points if x.name == name] for name in sorted(points.names)}


def require_installed() -> None:
    """Refuse a checkout that is not installed, or was installed before it had entry points."""
    if not any(point.module.startswith("edgeyard.") for point, *_ in registered().values()):
        raise PrerequisiteError(
            "This copy of edgeyard is not installed, or has changed since, so its targets cannot "
            "be found. In its folder, run: pip install -e ."
        )


def get_target(name: str) -> Target:
    """The target of that name. No other is imported."""
    if name not in _loaded:
        if name not in registered():
            require_installed()
            raise InputError(
                f"There is no target '{name}'. Choose from {format_list(registered(), 99)}."
            )
        _loaded[name] = _load(*registered()[name])
    return _loaded[name]


def _load(point: EntryPoint, *rivals: EntryPoint) -> Target:
    if any(rival.value != point.value for rival in rivals):
        places = " and ".join(each.value for each in (point, *rivals))
        raise PrerequisiteError(f"{places} are each the target '{point.name}'. Uninstall one.")
    try:
        target = point.load()
        if not isinstance(target, Target) or target.name != point.name:
            raise TypeError(f"it is not a Target named '{point.name}'")
        options = target.export_options.model_fields | target.run_options.model_fields
        if clash := _RESERVED & options.keys():
            raise TypeError(f"it may not have an option named {format_list(sorted(clash))}")
    except (Exception, SystemExit) as error:  # another package's code can raise anything
        raise PrerequisiteError(
            f"The {point.name} target cannot be loaded from {point.value}: {first_line(error)}. "
            "Install its package again, or uninstall it."
        ) from error
    return target


def ask_each(question: Callable[[Target], Answer]) -> Iterator[Answer]:
    """Each target's answer. One that fails is left out, and `edgeyard doctor` says why."""
    for name in registered():
        try:
            yield question(get_target(name))
        except Exception as error:
            logging.getLogger("edgeyard").debug("Leaving out the %s target: %s", name, error)


def all_targets() -> dict[str, Target]:
    """Every target that can be loaded, by name."""
    return dict(ask_each(lambda target: (target.name, target)))


def export_options() -> list[type[Options]]:
    """Every target's options for export."""
    return [target.export_options for target in all_targets().values()]


def run_options() -> list[type[Options]]:
    """Every target's options for loading a bundle."""
    return [target.run_options for target in all_targets().values()]


def package_of(name: str) -> Path:
    """The top package, or single module, that holds a target's code."""
    get_target(name)
    module = sys.modules[registered()[name][0].module.partition(".")[0]]
    return Path(next(iter(getattr(module, "__path__", [module.__file__]))))
